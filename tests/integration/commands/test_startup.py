"""The imports and network requests of a command. Each test starts a new interpreter."""

import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Thread

import pytest

from tests.helpers import fakes
from tests.helpers.commands import (
    FEW_SCENES,
    MOBILENET,
    TRAIN_COMMAND,
    require_download,
    run_subprocess,
)

COMMANDS = (
    "fit",
    "validate",
    "test",
    "predict",
    "score",
    "sweep",
    "compare",
    "analyze",
    "workspace",
)
INVALID_COMMAND_LINES = (
    "fti",
    "fit --config cam/scens",
    "test --run_dir nowhere",
    "predict",
    "analyze unit",
)


@pytest.mark.parametrize(
    "command_line", ["--help", *(f"{name} --help" for name in COMMANDS), *INVALID_COMMAND_LINES]
)
def test_help_and_usage_errors_import_no_large_library(command_line):
    command = [sys.executable, "-X", "importtime", *TRAIN_COMMAND[1:], *command_line.split()]
    process = subprocess.run(command, capture_output=True, text=True)
    imported = {row.split("|")[-1].strip() for row in process.stderr.splitlines()}
    assert "heatbox_cli.main" in imported
    assert not imported & {"torch", "numpy", "wandb"}
    assert bool(process.returncode) == (command_line in INVALID_COMMAND_LINES)


def test_error_message_is_last_line_of_stderr(tmp_path):
    command = [*TRAIN_COMMAND, "fit", "--config", "cam/scenes", "--data.batch_size", "0"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.stderr.splitlines()[-1].startswith("heatbox: error: batch_size")


@pytest.fixture
def recording_proxy():
    """Yield an environment that uses a loopback proxy, and the request lines that it receives."""
    requests = []

    class RecordingHandler(StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with ThreadingTCPServer(("127.0.0.1", 0), RecordingHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_address[1]}"
        set_by_heatbox = ("NO_ALBUMENTATIONS_UPDATE", "HF_HUB_DISABLE_TEL", "WANDB_ERROR_REPORTING")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.lower().endswith("_proxy") or name.startswith(set_by_heatbox))
        }
        yield environment | {"HTTP_PROXY": address, "HTTPS_PROXY": address}, requests
        server.shutdown()


def test_logged_out_commands_request_only_missing_downloads(recording_proxy, tmp_path):
    require_download(MOBILENET)
    environment, requests = recording_proxy
    options = ("--model.image_size", "32", "--data.augment", "{HorizontalFlip: {}}", *FEW_SCENES)
    fit = ("fit", "--config", "probe/scenes", *options, "--run_dir", tmp_path / "run")
    run_subprocess(*fit, program=TRAIN_COMMAND, env=environment)
    assert list((tmp_path / "run/wandb").glob("offline-run-*"))
    assert requests == []
    script = "import heatbox; heatbox.load('test_resnet.r160_in1k')"
    empty_cache = {"HF_HUB_CACHE": str(fakes.write_lines(tmp_path / "hub/empty").parent)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment | empty_cache) as process:
        while process.poll() is None and not requests:
            time.sleep(0.1)
        process.kill()
    assert requests


def test_first_download_accepts_very_large_hub_timeout(tmp_path):
    """The hub's client overflows as it connects, so a loopback server is enough to show it."""
    requested_paths = []

    class MissingFileHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), MissingFileHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://localhost:{server.server_port}",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
        }
        script = "import heatbox, huggingface_hub as hub; hub.hf_hub_download('a/b', 'c')"
        process = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert requested_paths == ["/a/b/resolve/main/c"], process.stderr[-500:]
