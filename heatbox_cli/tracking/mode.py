"""Decides whether a command logs to W&B online. Private data does so only on request."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import wandb

from heatbox_cli.config.path_options import DATA_SOURCE_OPTIONS
from heatbox_cli.runs.run_directory import Config, flatten_config
from heatbox_cli.startup import is_agent_trial

# Matched exactly, since a subclass may read anything. ImageNet and MiniImageNet are absent because
# they accept any images in their layout.
_PUBLIC_DATAMODULES = frozenset(
    f"datamodules.{name}"
    for name in (
        "CUB", "CUBAttributes", "CUBEpisodes", "Omniglot", "VOC",
        "CaptionedScenes", "Glyphs", "QuestionedScenes", "Scenes", "Shapes",
    )
)  # fmt: skip
_ONLINE_MODES = ("online", "run", "shared")
_REQUEST_OPTION = re.compile(r"--trainer\.logger\.(?:init_args\.)?(project|entity|mode)(?:=|$)")


class Mode(NamedTuple):
    name: str  # the `mode` of `wandb.init`
    reason: str = ""  # if offline: why, and how to go online


def select_mode(options: dict[str, Any], configs: Sequence[Config], is_requested: bool) -> Mode:
    """Return the mode for a command.

    Args:
        options: The W&B logger's options.
        configs: The config of every run whose data the command logs.
        is_requested: Whether the logger's options ask for W&B on this data.
    """
    name = options.get("mode") or wandb.setup().settings.mode
    if name == "disabled":
        return Mode(name)
    if options.get("offline") or name not in _ONLINE_MODES:
        setting = "WANDB_MODE or `wandb offline`"
        if options.get("offline") or options.get("mode"):
            setting = "trainer.logger." + ("offline" if options.get("offline") else "mode")
        return Mode("offline", f"{setting} selects offline mode. Unset it to log online.")
    private = next(filter(None, map(_find_private_source, configs)), None)
    if private and not (is_requested or _is_requested_by_environment()):
        return Mode(
            "offline",
            f"{private} may be your own data. To log it online, run `wandb login` and set "
            "WANDB_PROJECT or WANDB_MODE=online.",
        )
    if not wandb.login(prompt=False, verify=False):
        return Mode("offline", "you are not logged in. To log online, run `wandb login`.")
    return Mode(name)


def get_request(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of the logger's `options` that ask for online logging."""
    request = {name: options[name] for name in ("project", "entity") if options.get(name)}
    return request | ({"mode": options["mode"]} if options.get("mode") in _ONLINE_MODES else {})


def has_same_source(config: Config, other: Config) -> bool:
    """Return whether two configs read their data from the same files."""
    first, second = flatten_config(config["data"], "data."), flatten_config(other["data"], "data.")
    if (class_path := first["data.class_path"]) != second["data.class_path"]:
        return False
    if not class_path.startswith("datamodules.") or class_path.count(".") > 1:
        return first == second  # any option of a user's class may select files
    return all(first.get(name) == second.get(name) for name in DATA_SOURCE_OPTIONS)


def find_request_overrides(overrides: Sequence[str]) -> set[str]:
    """Return which of `project`, `entity` and `mode` the command line sets."""
    return {match[1] for match in map(_REQUEST_OPTION.match, overrides) if match}


def _find_private_source(config: Config) -> str | None:
    data = flatten_config(config["data"])
    if data["class_path"] not in _PUBLIC_DATAMODULES:
        return str(data["class_path"])
    return "data.attributes" if data.get("attributes") else None


def _is_requested_by_environment() -> bool:
    has_destination = any(map(os.environ.get, ("WANDB_PROJECT", "WANDB_ENTITY")))
    return has_destination or os.environ.get("WANDB_MODE") in _ONLINE_MODES or is_agent_trial()
