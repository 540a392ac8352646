"""A logged-in user's own data reaches the server only on request."""

import pytest

import datamodules
from heatbox_cli.tracking.mode import select_mode
from tests.helpers import fakes
from tests.helpers.commands import MINIMAL, MINIMAL_SCENES
from tests.helpers.wandb_fixtures import run_heatbox

PRIVATE_DATAMODULES = {
    "Captions", "Folder", "FolderAttributes", "FolderEpisodes", "ImageDataModule", "ImageNet",
    "MiniImageNet", "VQAFiles", "Words",
}  # fmt: skip


def write_dataset(root):
    for split in ("train", "val", "test"):
        for index in range(6):
            fakes.write_random_image(
                root / split / "ab"[index % 2] / f"{index}.jpg", seed=hash((split, index)) % 10**6
            )
    return root


def get_mode(class_path, **init_args):
    return select_mode(
        {}, [{"data": {"class_path": class_path, "init_args": init_args}}], False
    ).name


@pytest.fixture
def fit_arguments(tmp_path):
    data = ("--data.root", write_dataset(tmp_path / "photos"))
    return "fit", "--config", "cam/folder", *MINIMAL, *data, "--run_dir", tmp_path / "run"


def test_only_public_datamodules_default_to_online(server):
    offline = {name for name in datamodules.__all__ if get_mode(f"datamodules.{name}") == "offline"}
    assert offline == PRIVATE_DATAMODULES
    assert get_mode("datamodules.mine.CUB") == "offline"
    assert get_mode("datamodules.CUBAttributes", attributes="mine.csv") == "offline"


@pytest.mark.parametrize(
    ("name", "value"),
    [("PROJECT", "mine"), ("ENTITY", "team"), ("MODE", "online"), ("SWEEP_ID", "sweep1")],
)
def test_variable_requests_online_logging(server, monkeypatch, name, value):
    monkeypatch.setenv(f"WANDB_{name}", value)
    assert get_mode("datamodules.Folder") == "online"


def test_private_data_makes_no_request(server, fit_arguments, tmp_path, capsys):
    run = tmp_path / "run"
    commands = [
        fit_arguments,
        ("test", "--run_dir", run),
        ("analyze", "units", "--run_dir", run),
        ("analyze", "scrambling", run, "--steps", 0, "--out", tmp_path / "analysis"),
    ]
    for command in commands:
        run_heatbox(*command)
        status = capsys.readouterr().err
        assert f"W&B: logging offline to {tmp_path}" in status
        assert "datamodules.Folder may be your own data" in status
    assert server.request_count == 0


def test_saved_project_applies_to_fitted_data_only(server, fit_arguments, tmp_path, capsys):
    project = ("--trainer.logger.project", "mine")
    run_heatbox(*fit_arguments, *project)
    (run,) = server.runs.values()
    assert f"W&B: logging online to {server.url}/tester/mine/runs/" in capsys.readouterr().err
    other_data = ("--run_dir", tmp_path / "run", "--data.root", write_dataset(tmp_path / "other"))
    run_heatbox("test", *other_data)
    run_heatbox("validate", "--run_dir", tmp_path / "run")
    assert sum("val/best_pictures" in row for row in run.history) == 2
    assert not any("test/" in name for name in [*run.summary, *run.files])
    run_heatbox("test", *other_data, *project)
    assert "test/pictures" in run.summary


def test_stage_on_private_data_keeps_run_offline(server, tmp_path, capsys):
    stage = {"data": "datamodules.Folder", "data.root": write_dataset(tmp_path / "photos")}
    stage["trainer.max_epochs"] = 1
    options = [f"--stages.classifier.{name}={value}" for name, value in stage.items()]
    options += ["--run_dir", tmp_path / "run"]
    with pytest.raises(SystemExit, match="class"):  # after the stage has logged
        run_heatbox("fit", "--config", "gcnet/scenes", *MINIMAL_SCENES[2:], *options)
    assert (tmp_path / "run/stages/classifier/pictures").exists()
    assert server.request_count == 0
