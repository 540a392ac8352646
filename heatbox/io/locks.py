"""Exclusive file locks."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from heatbox.errors import HeatboxError

_LOCK_TIMEOUT_SECONDS = 3  # a killed run's worker processes hold its lock until they exit
_LEASE_SECONDS = 20
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def acquire_lock(path: Path, timeout: float | None = None) -> Iterator[None]:
    """Hold an exclusive lock that ends with its process, on any host and after any kill.

    Where the file system has no `flock`, the lock is a lease that a thread renews. Another process
    takes it over once it has seen no renewal for `_LEASE_SECONDS`, which extends `timeout`.

    Raises:
        filelock.Timeout: If another process still holds the lock after `timeout` seconds.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        lock = SoftFileLease(
            f"{path}.lease",
            lease_duration=_LEASE_SECONDS,
            heartbeat_interval=_LEASE_SECONDS / 10,
            on_compromise=lambda _: os.kill(os.getpid(), signal.SIGTERM),  # there is a new writer
        )
        lock.acquire(timeout and timeout + _LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` exclusively, creating it if necessary, or raise `HeatboxError`."""
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(acquire_lock(directory / ".lock", _LOCK_TIMEOUT_SECONDS))
        except Timeout:
            raise HeatboxError(f"{directory} is in use by another process") from None
        yield
