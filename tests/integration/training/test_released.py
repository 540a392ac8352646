"""Checkpoints, run directories and sweep directories of released versions keep opening.

released/0.4.0.tar.xz holds files as 0.4.0 wrote them; released/record.py records such an archive.
The JSON files hold 0.3's run directories without their weights.
"""

import json
import shutil
from inspect import isabstract
from pathlib import Path

import pytest
import torch
import yaml

from heatbox import load
from heatbox.checkpoint.serialization import read_checkpoint
from heatbox.networks import SerializableModule
from tests.helpers import fakes
from tests.helpers.commands import read_metrics, run_command
from tests.released.record import FIT_OPTIONS, INTERRUPTED, WORKING_DIRECTORY

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released"
RELEASED = sorted(RELEASED_DIRECTORY.glob("*.json"))


@pytest.fixture(scope="module")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(RELEASED_DIRECTORY / "0.4.0.tar.xz", directory)
    return directory


@pytest.fixture
def expected(extracted_archive, tmp_path, monkeypatch):
    """Run in a copy of the archive, in fp32, and return its `expected.json`."""
    monkeypatch.chdir(shutil.copytree(extracted_archive, tmp_path / "files"))
    for path in Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace(str(WORKING_DIRECTORY), str(tmp_path)))
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # no bf16
    return json.loads(Path("expected.json").read_text())


def assert_same_predictions(model, expected_results, **load_options):
    predictor = load(model, "cpu", **load_options)
    predictor.top = 2
    if predictor.network.search:
        predictor.rule = type(predictor.rule)(0.0)
    for expected_result in expected_results:
        result = predictor(expected_result["image"])
        pairs = zip(result.as_dict()["objects"], expected_result["objects"], strict=True)
        for actual, recorded in pairs:
            assert actual["label"] == recorded["label"]
            assert actual["score"] == pytest.approx(recorded["score"], rel=2e-3, abs=1e-5)
            assert actual.get("box") == pytest.approx(recorded.get("box"), abs=0.6)
        map_means = [float(found.heatmap.scores.mean()) for found in result.found]
        assert map_means == pytest.approx(expected_result["map_means"], abs=2e-3)


def test_archive_holds_every_network(extracted_archive):
    entries = [read_checkpoint(path)["heatbox"] for path in extracted_archive.rglob("*.ckpt")]
    entries += [entry["settings"].get("classifier", entry) for entry in entries]
    concrete_names = {
        name
        for name, network_class in SerializableModule.by_name.items()
        if network_class.__module__.startswith("heatbox.") and not isabstract(network_class)
    }
    assert {entry["network"] for entry in entries} == concrete_names


@pytest.mark.parametrize("name", FIT_OPTIONS)
def test_finished_run_keeps_its_digests_metrics_and_predictions(name, expected, capsys):
    recorded, run = expected["runs"][name], Path("runs", name)
    recorded_metrics = read_metrics(run)
    assert_same_predictions(run, recorded["predictions"], **recorded["load_options"])
    run_command(*recorded["arguments"], "--run_dir", run)
    assert "already finished" in capsys.readouterr().out
    (run / "metrics.json").unlink()
    for command in ("validate", "test"):
        run_command(command, "--run_dir", run, "--trainer.accelerator=cpu")
    metrics = read_metrics(run)  # it also has the metrics that were added since
    assert {key: metrics[key] for key in recorded_metrics} == pytest.approx(
        recorded_metrics, abs=5e-3
    )


def test_crop_classifier_keeps_its_predictions(expected):
    assert_same_predictions("runs/probe/analyses/crops.ckpt", expected["crops"])


@pytest.mark.parametrize("name", INTERRUPTED)
def test_interrupted_run_resumes_to_the_recorded_weights(name, expected, capsys):
    run = Path("interrupted", name)
    run_command(*expected["runs"][name]["arguments"], "--run_dir", run)
    output = capsys.readouterr().out
    assert "Resuming" in output
    assert "Stage" not in output
    paths = (directory / "checkpoints/last.ckpt" for directory in (run, Path("runs", name)))
    actual_weights, recorded_weights = (read_checkpoint(path)["state_dict"] for path in paths)
    torch.testing.assert_close(actual_weights, recorded_weights, atol=2e-3, rtol=1e-2)


def test_default_run_directory_is_found_again(expected, capsys):
    run_command(*expected["runs"]["cam"]["arguments"])
    assert f"Resuming {expected['default_directory']} " in capsys.readouterr().out


def test_sweep_keeps_its_trials_and_adds_another(expected):
    recorded_trials = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    run_command(*expected["sweep"], "--count=3")
    *earlier_trials, new_trial = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert earlier_trials == recorded_trials
    assert new_trial["state"] in ("finished", "pruned")


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_run_of_version_0_3_is_scored_and_predicts(file, tmp_path):
    recorded, run = json.loads(file.read_text()), tmp_path / "run"
    fakes.write_lines(run / "run.json", json.dumps(recorded["run"]))
    fakes.write_lines(run / "config.yaml", yaml.safe_dump(recorded["config"]))
    classes = recorded["checkpoint"]["heatbox"]["classes"]
    classes |= {key: tuple(classes[key]) for key in ("ids", "names")}  # as before JSON
    state = {name: torch.full(shape, 0.01) for name, shape in recorded["shapes"].items()}
    torch.save(
        recorded["checkpoint"] | {"state_dict": state},
        fakes.write_lines(run / "checkpoints/best.ckpt"),
    )
    run_command("test", "--run_dir", run, "--pictures.count", "0")
    assert read_metrics(run).keys() & {"test/top1", "test/accuracy"}
    photo = fakes.write_random_image(tmp_path / "photo.jpg")
    predictor = load(run, support={"a": photo, "b": photo} if "relation" in file.stem else None)
    assert predictor(photo).objects[0].label in predictor.network.classes.names
    shapes = [tensor.shape for tensor in predictor.network.state_dict().values()]
    assert shapes == [tensor.shape for name, tensor in state.items() if name.startswith("network.")]
