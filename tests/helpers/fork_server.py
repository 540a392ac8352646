"""Runs a Python script in a fork of a server process that has already done the slow imports.

A fork has its own PID, environment, working directory, pipes and signal handlers, and runs the
exit handlers that it registers. It does not repeat what a module does at import time: a test that
depends on that must start a new interpreter. Linux only.
"""

import atexit
import gc
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from functools import cache
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import SimpleNamespace

_PRELOADED_MODULES = ("heatbox_cli.main", "heatbox_cli.training.runner", "albumentations")
_MAX_REQUEST_BYTES = 2**18
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")  # in Lightning's order of precedence


class ForkedProcess:
    """The subset of `subprocess.Popen` that tests use, with stdout and stderr as text pipes.

    Args:
        command: The interpreter, the script and its arguments.
        stdout: `subprocess.PIPE` or `subprocess.DEVNULL`.
    """

    def __init__(self, command, stdout=subprocess.PIPE, cwd=None, env=None):
        self.args, self.returncode = command, None
        status_reader, status_writer = os.pipe()
        stderr_reader, stderr_writer = os.pipe()
        self._output = {stderr_reader: bytearray()}
        if stdout == subprocess.PIPE:
            stdout_reader, stdout_writer = os.pipe()
            self._output[stdout_reader] = bytearray()
        else:
            stdout_reader, stdout_writer = None, os.open(os.devnull, os.O_WRONLY)
        self._readers, self._open_readers = (stdout_reader, stderr_reader), list(self._output)
        writers = (stdout_writer, stderr_writer, status_writer)
        socket.send_fds(_connect(), [_encode_request(command, cwd, env)], writers)
        for writer in writers:
            os.close(writer)
        self._status = Connection(status_reader, writable=False)
        self.pid = self._status.recv()

    def poll(self):
        if self.returncode is None and self._status.poll():
            self.returncode = self._status.recv()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=400):
        """Wait until the process has exited and its pipes are closed, and return their text."""
        deadline = time.monotonic() + timeout
        while self._open_readers or self.poll() is None:
            ready = wait(self._open_readers or [self._status], deadline - time.monotonic())
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            for reader in set(ready) & set(self._open_readers):
                if chunk := os.read(reader, 2**16):
                    self._output[reader] += chunk
                else:
                    self._open_readers.remove(reader)
                    os.close(reader)
        return tuple(None if fd is None else self._output[fd].decode() for fd in self._readers)


def _encode_request(command, cwd, env):
    environment = dict(os.environ if env is None else env)
    return json.dumps([command[1:], os.path.abspath(cwd or "."), environment]).encode()


@cache
def _connect():
    """Start the server, which exits when this process closes its end of the socket."""
    client_end, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_end:
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(server_end.fileno())],
            cwd=Path(__file__).resolve().parents[2],
            pass_fds=[server_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # a fork's `sys.stdout` and `sys.stderr` must not be seekable
            stderr=subprocess.STDOUT,
        )
    with server.stdout:
        output = server.stdout.read()  # the server closes the pipe when it is ready
    assert client_end.recv(1), output.decode()
    atexit.register(server.wait)
    atexit.register(client_end.close)
    return client_end


def _preload():
    gc.disable()
    for name in _PRELOADED_MODULES:
        import_module(name)
    import_module("numba").njit(lambda: 0)()  # the first call initializes Numba's compiler
    gc.freeze()
    gc.enable()


def _redirect_output(stdout, stderr):
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)


def _serve(connection):
    """Fork for each request. Returns the request in the fork, and never in the server."""
    _redirect_output(os.open(os.devnull, os.O_WRONLY), os.open(os.devnull, os.O_WRONLY))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps the monitors
    connection.send(b"1")
    while True:
        request, descriptors, *_ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        if not request:
            sys.exit()
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    # This is a monitor, which forks again and reports the PID and the exit status of its child.
    connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    stdout, stderr, status_descriptor = descriptors
    with Connection(status_descriptor, readable=False) as status:
        if pid := os.fork():
            try:
                os.close(stdout)
                os.close(stderr)
                status.send(pid)
                status.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    _redirect_output(stdout, stderr)
    return request


class _RankProcess:
    """The subset of `subprocess.Popen` that Lightning's launcher uses, for a forked child."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _fork_second_rank(request):
    """Fork the child that Lightning will ask for, before this process has any state or threads.

    Returns:
        `request` in rank 0, and the request of Lightning's launcher in rank 1.
    """
    reader, writer = Pipe(duplex=False)
    if not (pid := os.fork()):
        writer.close()
        try:
            return reader.recv_bytes()
        except EOFError:  # rank 0 has exited without launching a rank
            os._exit(0)
    reader.close()
    launcher = import_module("pytorch_lightning.strategies.launchers.subprocess_script")

    def start_rank(command, env, cwd):
        launcher.subprocess = subprocess  # any further rank is a new interpreter
        with writer:
            writer.send_bytes(_encode_request(command, cwd, env))
        return _RankProcess(pid)

    launcher.subprocess = SimpleNamespace(Popen=start_rank)
    return request


def _run_script(request):
    """Run a script as the interpreter does, and return its exit code."""
    sys.argv, directory, environment = json.loads(request)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    rank = next((environment[name] for name in _RANK_VARIABLES if name in environment), 0)
    import_module("pytorch_lightning.utilities").rank_zero_only.rank = int(rank)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _main():
    _preload()
    request = _serve(socket.socket(fileno=int(sys.argv[1])))
    if "overlays/ddp_cpu" in json.loads(request)[0]:
        request = _fork_second_rank(request)
    exit_code = 1

    # Runs after the script's exit handlers, and skips the server's, which delete W&B's media files.
    @atexit.register
    def exit_fork():
        multiprocessing.util._exit_function()  # stops loader workers and releases semaphores
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)

    exit_code = _run_script(request)


if __name__ == "__main__":
    _main()
