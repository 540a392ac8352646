"""Checks of option values."""

from heatbox.errors import HeatboxError


def validate_minimum(minimum: int, **values: float | None) -> None:
    """Raise `HeatboxError` for the first of `values` that is below `minimum`. None is accepted."""
    for name, value in values.items():
        if value is not None and value < minimum:
            raise HeatboxError(f"{name} must be at least {minimum}, got {value}")
