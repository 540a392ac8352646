"""The exception for invalid user input, and helpers for its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_READ_ERRORS = (OSError, ValueError, OverflowError, RecursionError)


class HeatboxError(Exception):
    """Invalid input. The command line prints the message without a traceback."""


@contextmanager
def wrap_read_errors(source: object, *exception_types: type[BaseException]) -> Iterator[None]:
    """Re-raise read errors and `exception_types` as a `HeatboxError` that names `source`."""
    caught: tuple[type[BaseException], ...] = (*_READ_ERRORS, *exception_types)
    try:
        yield
    except HeatboxError:
        raise
    except UnicodeDecodeError as error:
        reason = "it is not UTF-8: save it in that encoding ('CSV UTF-8' in a spreadsheet)"
        raise HeatboxError(f"cannot read {source}: {reason}") from error
    except caught as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise HeatboxError(f"cannot read {source}: {cause}") from error


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices`, or "" if none is close."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
