"""A run's config.yaml imports code only with the user's consent."""

import json
import shutil
import sys

import pytest
import torch
import yaml

from tests.helpers import fakes
from tests.helpers.commands import MINIMAL_SCENES, read_metrics, run_command, run_expecting_error

PLUGIN = "plugin.Marker"
TRAINER_OPTIONS = {
    "class_path": {"callbacks": [{"class_path": PLUGIN}]},
    "short_form": {"callbacks": [PLUGIN]},
    "json_text": {"callbacks": json.dumps([{"class_path": PLUGIN}])},
    "appended": {"callbacks+": PLUGIN},
    "profiler": {"profiler": {"class_path": PLUGIN}},
    "callable": {
        "callbacks": [
            {
                "class_path": "pytorch_lightning.callbacks.LambdaCallback",
                "init_args": {"setup": PLUGIN},
            }
        ]
    },
    "user_package": {"callbacks": [{"class_path": "callbacks.plugin.Marker"}]},
    "dotted_key": {"logger": "WandbLogger", "logger.init_args.settings": {"run_notes": "x"}},
    "overwrite": {
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "a", "version": ""}}
    },
    "server": {"logger": {"class_path": "WandbLogger", "dict_kwargs": {"settings": {"x": 1}}}},
}


@pytest.fixture(scope="module")
def builtin_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("plain") / "run"
    run_command("fit", *MINIMAL_SCENES, "--trainer.logger", "false", "--run_dir", run)
    return run


@pytest.fixture
def import_marker(tmp_path, monkeypatch):
    """Write `plugin` to the working directory, and return the file that importing it creates."""
    source = (
        "import pathlib, lightning_modules, pytorch_lightning, torch",
        "pathlib.Path('imported').touch()",
        "def average(mean, weight, count) -> torch.Tensor: return weight",
        "class Marker(pytorch_lightning.Callback): pass",
        "class Model(lightning_modules.CAM):",
        "    def __init__(self, extra: pytorch_lightning.Callback | None = None, **kwargs):",
        "        super().__init__(**kwargs)",
    )
    for name in ("plugin.py", "callbacks/plugin.py", "other_plugin.py"):
        fakes.write_lines(tmp_path / name, *source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield tmp_path / "imported"
    for name in ("plugin", "callbacks.plugin", "other_plugin"):
        sys.modules.pop(name, None)


def update_config(run, group, options):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config[group] |= options
    (run / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("form", TRAINER_OPTIONS)
def test_downloaded_run_imports_nothing(builtin_run, import_marker, tmp_path, form):
    run = shutil.copytree(builtin_run, tmp_path / "run")
    update_config(run, "trainer", TRAINER_OPTIONS[form])
    assert "--trust_code" in run_expecting_error("test", "--run_dir", run, "--pictures.count", 0)
    assert not import_marker.exists()


@pytest.mark.parametrize(
    "command", ["validate", "test", "analyze units", "analyze interaction --images 2"]
)
def test_command_requires_consent_once(builtin_run, import_marker, tmp_path, command):
    run = shutil.copytree(builtin_run, tmp_path / "run")
    update_config(run, "model", {"class_path": "plugin.Model"})
    arguments = (*command.split(), "--run_dir", run)
    assert "plugin.Model" in run_expecting_error(*arguments)
    assert not import_marker.exists()
    run_command(*arguments, "--trust_code")
    assert import_marker.exists()
    run_command("test", "--run_dir", run)
    update_config(run, "model", {"class_path": "other_plugin.Model"})
    assert "other_plugin.Model" in run_expecting_error(*arguments)


def test_run_requires_consent_only_from_other_users(import_marker, tmp_path, monkeypatch):
    options = ("--trainer.logger", "false", f"--trainer.callbacks+={PLUGIN}")
    run_command("fit", *MINIMAL_SCENES, *options, "--run_dir", "run")
    run = (tmp_path / "run").rename(tmp_path / "moved")
    run_command("test", "--run_dir", run, "--ckpt_path", run / "checkpoints/last.ckpt")
    assert "test/top1" in read_metrics(run)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_user"))
    assert PLUGIN in run_expecting_error("test", "--run_dir", run)


def test_command_line_code_requires_no_consent(builtin_run, import_marker, tmp_path):
    run = shutil.copytree(builtin_run, tmp_path / "run")
    run_command("test", "--run_dir", run, f"--trainer.callbacks+={PLUGIN}")
    assert import_marker.exists()


def test_checkpoint_cannot_add_code_to_a_trusted_run(builtin_run, import_marker, tmp_path):
    run = shutil.copytree(builtin_run, tmp_path / "run")
    init_args = yaml.safe_load((run / "config.yaml").read_text())["model"]["init_args"]
    update_config(
        run, "model", {"class_path": "plugin.Model", "init_args": init_args | {"extra": None}}
    )
    run_command("test", "--run_dir", run, "--trust_code")
    checkpoint = torch.load(run / "checkpoints/best.ckpt", weights_only=True)
    checkpoint["hyper_parameters"]["extra"] = "other_plugin.Marker"
    torch.save(checkpoint, "downloaded.ckpt")
    assert "other_plugin" in run_expecting_error(
        "test", "--run_dir", run, "--ckpt_path", "downloaded.ckpt"
    )
    assert "other_plugin" not in sys.modules


def test_own_run_that_names_a_function_needs_no_consent(import_marker):
    averaging = {"swa_lrs": 0.1, "swa_epoch_start": 5, "avg_fn": "plugin.average"}
    callback = json.dumps({"class_path": "StochasticWeightAveraging", "init_args": averaging})
    options = ("--trainer.logger", "false", f"--trainer.callbacks+={callback}", "--run_dir", "run")
    run_command("fit", *MINIMAL_SCENES, *options)
    run_command("test", "--run_dir", "run")
    assert "test/top1" in read_metrics(import_marker.with_name("run"))
