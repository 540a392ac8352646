"""Process settings: CPU count, the memory allocator and termination with the parent."""

import ctypes
import multiprocessing
import os
import platform
import signal
import time
from functools import cache
from threading import Thread

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
# Forked workers inherit the sample list. Python's default method would pickle it for each one.
WORKER_START_METHOD = "fork" if platform.system() == "Linux" else None


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


@cache
def configure_allocator() -> None:
    """Make glibc reuse large blocks, process-wide, so that activations cause no page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def exit_with_parent() -> None:
    """Terminate this process when its parent exits, to release its locks and GPU memory."""
    parent, parent_pid = multiprocessing.parent_process(), os.getppid()

    def watch_parent() -> None:
        if parent:
            parent.join()
        else:
            while os.getppid() == parent_pid:
                time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)  # a process that is blocked on a dead rank never runs its signal handler
        os._exit(1)

    Thread(target=watch_parent, daemon=True).start()
