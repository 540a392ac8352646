"""Ends the process by the signal that stopped it, after cleanup.

W&B's agent counts a positive exit status as a failure and shuts down after a few, whereas death
by a signal is how it expects a stopped trial to end.
"""

import os
import signal
import sys
from contextlib import suppress


class Terminated(SystemExit):
    """Raised in the main thread on SIGTERM."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def is_keyboard_interrupt(error: BaseException) -> bool:
    """Return whether `error` is a KeyboardInterrupt, or Lightning's `exit(1)` in response."""
    cause = error.__context__ if isinstance(error, SystemExit) else error
    return isinstance(cause, KeyboardInterrupt)


def exit_by_signal(signal_number: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # the reader may have exited
            stream.flush()
    signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
