"""W&B's parameter distributions, as Optuna's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

_QUANTILE = FloatDistribution(1e-6, 1 - 1e-6)


@dataclass(frozen=True)
class Parameter:
    """Optuna samples from `distribution`, and `to_value` maps a sample to the option's value."""

    distribution: BaseDistribution
    to_value: Callable[[Any], Any]
    grid: range | None = None  # all possible samples, if the parameter is discrete


def read_parameters(specs: dict[str, Any], prefix: str = "") -> dict[str, Parameter]:
    """Return a sweep file's `parameters` by dotted name. Raise `ValueError` if one is invalid."""
    parameters: dict[str, Parameter] = {}
    for name, spec in specs.items():
        try:
            if "parameters" in spec:
                parameters |= read_parameters(spec["parameters"], f"{prefix}{name}.")
            else:
                parameters[prefix + name] = _parse_parameter(spec)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"needs {error}" if isinstance(error, KeyError) else f"is invalid ({error})"
            raise ValueError(f"the parameter {prefix}{name} {cause}") from error
    return parameters


def _parse_parameter(spec: dict[str, Any]) -> Parameter:
    if "value" in spec or "values" in spec:
        values = [spec["value"]] if "value" in spec else spec["values"]
        return _parse_categorical(values, spec.get("probabilities"))
    has_int_bounds = all(isinstance(spec.get(end), int) for end in ("min", "max"))
    kind = spec.get("distribution", "int_uniform" if has_int_bounds else "uniform")
    if kind == "int_uniform":
        low, high = int(spec["min"]), int(spec["max"])
        return Parameter(IntDistribution(low, high), int, range(low, high + 1))
    if not kind.startswith("q_"):
        return _parse_continuous(kind, spec)
    base, step = _parse_continuous(kind.removeprefix("q_"), spec), float(spec.get("q", 1))
    number_type = int if step.is_integer() else float  # an integer option rejects 8.0
    return Parameter(
        base.distribution, lambda sample: number_type(round(base.to_value(sample) / step) * step)
    )


def _parse_categorical(values: list[Any], probabilities: list[float] | None) -> Parameter:
    if not isinstance(values, list) or len(probabilities or values) != len(values):
        raise ValueError(f"values must be a list as long as any probabilities, got {values!r}")
    if probabilities:
        bounds = list(accumulate(probabilities))
        return Parameter(_QUANTILE, lambda u: values[sum(b <= u * bounds[-1] for b in bounds)])
    indices = range(len(values))  # Optuna's own choices cannot be lists or dicts
    return Parameter(CategoricalDistribution(list(indices)), values.__getitem__, indices)


def _parse_continuous(kind: str, spec: dict[str, Any]) -> Parameter:
    if kind in ("normal", "log_normal"):
        normal = NormalDist(float(spec.get("mu", 0)), float(spec.get("sigma", 1)))
        transform = math.exp if kind == "log_normal" else float
        return Parameter(_QUANTILE, lambda u: transform(normal.inv_cdf(u)))
    low, high = float(spec["min"]), float(spec["max"])  # YAML reads 1e-4 as a string
    if kind in ("uniform", "log_uniform_values", "inv_log_uniform_values"):
        return Parameter(FloatDistribution(low, high, log=kind != "uniform"), float)
    if kind in ("log_uniform", "inv_log_uniform"):
        sign = 1 if kind == "log_uniform" else -1
        return Parameter(FloatDistribution(low, high), lambda sample: math.exp(sign * sample))
    raise ValueError(f"heatbox has no distribution {kind}")
