"""Process setup for a command: error reporting, signal handling and fast imports."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from heatbox.errors import HeatboxError
from heatbox_cli.signals import Terminated, exit_by_signal, is_keyboard_interrupt


def is_agent_trial() -> bool:
    """Return whether `wandb agent` started this process."""
    return bool(os.environ.get("WANDB_SWEEP_ID"))


@contextmanager
def handle_errors_and_signals(is_process_entry: bool) -> Iterator[None]:
    """Exit with a short message on an expected error, and raise `Terminated` on SIGTERM.

    Args:
        is_process_entry: If true, the process ends by the received signal, after cleanup.
    """
    received_signals: list[int] = []

    def exit_by_received_signal() -> None:
        if received_signals:
            exit_by_signal(received_signals[0])

    def raise_terminated(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        raise Terminated

    if is_process_entry:
        # Registered before any library's exit handler, so it runs after all of them.
        atexit.register(exit_by_received_signal)
    # Lightning would exit with 0. All writes are atomic, so stopping is safe at any moment.
    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    except (HeatboxError, OSError) as error:
        # A DataLoader worker puts its traceback before the message.
        sys.exit(f"\nheatbox: error: {str(error).rpartition('HeatboxError: ')[2].strip()}")
    except (KeyboardInterrupt, SystemExit) as error:
        if not is_keyboard_interrupt(error):
            raise
        if is_agent_trial():  # W&B's Stop button sends SIGINT
            received_signals.append(signal.SIGINT)
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Exclude the objects that the block's imports create from garbage collection.

    torch and similar libraries create a million permanent objects. Scanning them takes seconds.
    """
    if gc.get_freeze_count():  # a second command in one process would freeze the first's garbage
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its objects as leaks
