"""Makes a trial that `wandb agent` starts run as it would under `heatbox sweep`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox_cli.config.recipes import read_settings
from heatbox_cli.sweeps.monitor import get_monitor_arguments


def adapt_agent_arguments(arguments: list[str]) -> list[str]:
    """Return the `fit` arguments with the swept values retyped and the sweep's metric monitored.

    Every rank inherits the agent's environment, and so computes the same arguments.
    """
    sweep = _fetch_sweep_config()
    if values_path := os.environ.get("WANDB_SWEEP_PARAM_PATH"):
        arguments = _retype_arguments(arguments, Path(values_path), sweep.get("parameters", {}))
    metric = sweep.get("metric") or {}
    split, _, name = metric.get("name", "").partition("/")
    if split not in ("val", "best"):
        return arguments
    maximize = metric.get("goal") == "maximize"
    return [*arguments, *get_monitor_arguments(arguments, f"val/{name}", maximize)]


def _fetch_sweep_config() -> dict[str, Any]:
    """Return the sweep file's content, which the agent does not pass on. Offline it is empty."""
    import wandb

    sweep_id = os.environ["WANDB_SWEEP_ID"]
    try:
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        if is_offline or not wandb.login(prompt=False, verify=False):
            return {}
        return dict(wandb.Api().sweep(sweep_id).config)
    except (wandb.Error, ValueError) as error:
        raise HeatboxError(f"W&B: cannot read the sweep {sweep_id}: {error}") from error


def _retype_arguments(arguments: list[str], values_path: Path, specs: dict[str, Any]) -> list[str]:
    """Replace the expansions of the `${args...}` macros, which format values with `str`."""
    entries = read_settings(values_path)
    entries.pop("wandb_version", None)
    with wrap_read_errors(values_path, KeyError, TypeError):
        values = {name: entry["value"] for name, entry in entries.items()}
    options = {name: [*_format_options(name, values[name], specs.get(name, {}))] for name in values}
    all_options = [option for group in options.values() for option in group]
    # Keyed by the arguments that the agent produces.
    replacements = {("--config", str(values_path.with_suffix(".json"))): all_options}
    for name, value in values.items():
        replacements[f"--{name}", str(value)] = options[name]
    tokens = [token for argument in arguments for token in _split_option(argument, replacements)]
    retyped: list[str] = []
    for token in tokens:
        previous = retyped[-1] if retyped else ""
        if (previous, token) in replacements:
            retyped[-1:] = replacements[previous, token]
        elif previous == "--config" and _is_json_of(token, values):
            retyped[-1:] = all_options
        else:
            retyped.append(token)
    return retyped


def _split_option(argument: str, known: dict[tuple[str, str], list[str]]) -> list[str]:
    option, _, text = argument.partition("=")
    return [option, text] if (option, text) in known else [argument]


def _is_json_of(text: str, values: dict[str, Any]) -> bool:
    try:
        return bool(json.loads(text) == values)
    except ValueError:
        return False


def _format_options(name: str, value: Any, spec: dict[str, Any]) -> Iterator[str]:
    if "parameters" in spec and isinstance(value, dict):
        for key, item in value.items():
            yield from _format_options(f"{name}.{key}", item, spec["parameters"].get(key, {}))
    else:
        value = _restore_type(value, spec)
        yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def _restore_type(value: Any, spec: dict[str, Any]) -> Any:
    """Return a number as the type that the sweep file implies: 1 and 1.0 can differ in meaning."""
    if type(value) not in (int, float):
        return value
    choices = [spec["value"]] if "value" in spec else spec.get("values", [])
    matches = [choice for choice in choices if type(choice) in (int, float) and choice == value]
    if matches:
        return matches[0] if len(matches) == 1 else value
    distribution = spec.get("distribution", "")
    is_integral = distribution.startswith("q_") and float(spec.get("q", 1)).is_integer()
    return round(value) if is_integral or distribution == "int_uniform" else value
