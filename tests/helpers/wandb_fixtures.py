"""Fixtures and commands for the tests that log to the loopback W&B server."""

import os
import subprocess
import sys
from pathlib import Path
from threading import Thread

import pytest
import wandb

from tests.helpers.commands import run_command
from tests.helpers.wandb_server import WandbServer


@pytest.fixture
def server(monkeypatch):
    """Yield a server that this process and its subprocesses are logged in to."""
    with WandbServer() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in server.get_environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        wandb.teardown()  # the SDK reads its environment once
        yield server
        wandb.teardown()
        server.shutdown()


def run_heatbox(*arguments, **environment):
    """Run a command in this process, with `environment` added and the SDK's state discarded."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        try:
            run_command(*arguments)
        finally:
            wandb.teardown()


def run_shell(command, **options):
    """Run a shell command, such as the `wandb sync` that heatbox prints, and return its output."""
    command = command.replace("wandb ", f"{sys.executable} -m wandb ", 1)
    result = subprocess.run(
        command, shell=True, capture_output=True, text=True, timeout=200, **options
    )
    assert result.returncode == 0, result.stderr
    assert "ERROR" not in result.stderr
    return result.stderr
