"""Reads a W&B sweep file."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.pruners import BasePruner, NopPruner, SuccessiveHalvingPruner

from heatbox.errors import wrap_read_errors
from heatbox_cli.config.recipes import find_configs, read_settings
from heatbox_cli.sweeps.monitor import get_monitor_arguments
from heatbox_cli.sweeps.space import Parameter, read_parameters

METHODS = ("grid", "random", "bayes")


@dataclass(frozen=True)
class SweepConfig:
    method: str
    metric: str
    maximize: bool
    parameters: dict[str, Parameter]
    pruner: BasePruner
    run_cap: int | None
    fit_arguments: list[str]  # common to all trials
    identity: list[Any]  # stored in sweep.json, and must be unchanged to resume

    def get_values(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the option values for Optuna's sampled `params`."""
        return {name: spec.to_value(params[name]) for name, spec in self.parameters.items()}

    def get_trial_arguments(self, params: dict[str, Any]) -> list[str]:
        return self.fit_arguments + [
            f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.get_values(params).items()
        ]


def read_sweep_config(file: Path, overrides: list[str]) -> SweepConfig:
    """Read `file`. `overrides` are `fit` options for every trial, and must not be swept."""
    spec = read_settings(file)
    with wrap_read_errors(file, TypeError, AttributeError):
        required_keys = ("method", "metric", "parameters", "command")
        if missing := [key for key in required_keys if not spec.get(key)]:
            raise ValueError(f"a sweep file needs {', '.join(missing)}")
        if spec["method"] not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {spec['method']}")
        metric, goal = spec["metric"].get("name", ""), spec["metric"].get("goal", "minimize")
        if not metric.startswith("val/"):
            raise ValueError(f"metric.name must be a validation metric, val/NAME, got {metric!r}")
        if goal not in ("maximize", "minimize"):
            raise ValueError(f"metric.goal must be maximize or minimize, got {goal}")
        parameters = read_parameters(spec["parameters"])
        for name, parameter in parameters.items():
            if spec["method"] == "grid" and not parameter.grid:
                raise ValueError(f"method grid needs discrete, unweighted values for {name}")
        fixed = [*_extract_fit_arguments(spec["command"]), *overrides]
        if swept := [token for token in overrides if token[2:].partition("=")[0] in parameters]:
            raise ValueError(f"a swept parameter cannot be overridden, got {swept[0]}")
        arguments = [*fixed, *get_monitor_arguments(fixed, metric, goal == "maximize")]
        # sweep.json stores `fixed` in this form. The metric and goal determine `arguments` from it.
        if goal == "maximize" and not any("checkpoints.monitor" in token for token in fixed):
            fixed.append(f"--checkpoints.monitor={metric}")
        configs = [read_settings(path) for path in find_configs(fixed)[1]]
        identity = [spec["method"], spec["metric"], spec["parameters"], fixed, configs]
        return SweepConfig(
            spec["method"],
            metric,
            goal == "maximize",
            parameters,
            _create_pruner(spec.get("early_terminate")),
            int(spec["run_cap"]) if spec.get("run_cap") else None,
            arguments,
            json.loads(json.dumps(identity)),
        )


def _extract_fit_arguments(command: list[Any]) -> list[str]:
    """Return the arguments after `fit`, without the macros that expand to the swept values."""
    tokens = list(map(str, command))
    if "fit" not in tokens:
        raise ValueError(f"command must be a list that runs heatbox's `fit`, got {command!r}")
    arguments: list[str] = []
    for token in tokens[tokens.index("fit") + 1 :]:
        if not token.startswith("${args"):
            arguments.append(re.sub(r"\$\{envvar:(\w+)\}", _expand_variable, token))
        elif arguments[-1:] == ["--config"]:
            arguments.pop()
    if any(token.startswith("--run_dir") for token in arguments):
        raise ValueError("command must not set --run_dir: each trial needs its own")
    return arguments


def _expand_variable(macro: re.Match[str]) -> str:
    if macro[1] not in os.environ:
        raise ValueError(f"it needs the environment variable {macro[1]}")
    return os.environ[macro[1]]


def _create_pruner(spec: dict[str, Any] | None) -> BasePruner:
    """W&B's hyperband is one bracket of successive halving, whose resource is validations."""
    if not spec:
        return NopPruner()
    has_schedule = "min_iter" in spec or {"max_iter", "s"} <= set(spec)
    if spec.get("type") != "hyperband" or not has_schedule:
        raise ValueError(
            f"early_terminate needs type hyperband, and min_iter or both max_iter and s, got {spec}"
        )
    eta = max(2, round(spec.get("eta", 3)))
    min_resource = spec.get("min_iter") or spec["max_iter"] // eta ** spec["s"]
    return SuccessiveHalvingPruner(min_resource=max(1, min_resource), reduction_factor=eta)
