import gc
import os
import shutil

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from tests.helpers.commands import TINY, run_command

pytest_plugins = ["tests.helpers.wandb_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# W&B's login and settings, and the runs whose code the user trusts.
_USER_STATE_VARIABLES = (
    "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "XDG_STATE_HOME",
)  # fmt: skip
_LONGEST_FILE = "test_contract.py"


def pytest_configure():
    """Use one thread per process. xdist's workers inherit the variables before any import."""
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
    torch.set_num_threads(1)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Start with the longest file, so that xdist's workers finish together on the unit tests."""
    items.sort(key=lambda item: item.path.name != _LONGEST_FILE)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would traverse the libraries' objects


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaks


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_state(tmp_path_factory):
    """Isolate the tests from the user's cache and W&B login, and disable telemetry."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "HEATBOX_"))]:
            patch.delenv(name)
        for name in _USER_STATE_VARIABLES:
            patch.setenv(name, str(home / name))
        patch.setenv("HEATBOX_CACHE", str(home / "cache"))
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_X_SAVE_REQUIREMENTS", "false")  # it reads every package's metadata
        yield


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning leaves its seed and ranks in the environment, where subprocesses would see them."""
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Return an empty cache directory that only this test uses."""
    monkeypatch.setenv("HEATBOX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def trained(tmp_path_factory, worker_id):
    """Return a fitted and tested CAM run on scenes. A test that modifies it must copy it."""
    base = tmp_path_factory.getbasetemp()
    directory = (base if worker_id == "master" else base.parent) / "shared"  # by all workers
    run, marker = directory / "run", directory / "complete"
    with FileLock(directory.with_suffix(".lock")):
        if not marker.exists():
            run_command("fit", "--config", "cam/scenes", "--config", TINY, "--run_dir", run)
            run_command("test", "--run_dir", run, "--save", "maps")
            marker.touch()
    return shutil.copytree(run, tmp_path_factory.mktemp("trained") / "run", symlinks=True)
