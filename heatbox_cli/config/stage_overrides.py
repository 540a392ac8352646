"""Merges the `stages` of all recipes and arguments. The parser would keep only the last."""

import json
from pathlib import Path
from typing import Any

import yaml

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.readers import read_bytes, read_text
from heatbox_cli.config.recipes import read_settings

_PREFIX = "--stages."


def merge_stages(arguments: list[str]) -> list[str]:
    """Return `arguments` with a single, final `--stages` of `{NAME: {OPTION: value}}`."""
    stages: dict[str, dict[str, Any]] = {}
    other_tokens, tokens = [], iter(arguments)
    for token in tokens:
        option, has_value, text = token.partition("=")
        if not (option in ("--config", "-c", "--stages") or option.startswith(_PREFIX)):
            other_tokens.append(token)
            continue
        text = text if has_value else next(tokens, "")
        with wrap_read_errors(option, yaml.YAMLError):
            if option.startswith(_PREFIX):
                name, _, key = option.removeprefix(_PREFIX).partition(".")
                value = yaml.safe_load(text)
                update = {name: {key: value} if key else value}
            elif option == "--stages":
                update = yaml.safe_load(text)
            else:
                is_file = not text.startswith("{")
                config = read_settings(Path(text)) if is_file else yaml.safe_load(text)
                # The parser opens only UTF-8 files, but takes any file's content.
                is_utf16 = is_file and b"\0" in read_bytes(text)
                other_tokens += [option, read_text(text) if is_utf16 else text]
                update = config.get("stages") or {}
        if not (isinstance(update, dict) and all(isinstance(v, dict) for v in update.values())):
            raise HeatboxError(f"stages must map stage names to options, got {update!r}")
        for name, options in update.items():
            stages.setdefault(name, {}).update(_flatten_stage(options))
    merged = [f"--stages={json.dumps(stages, ensure_ascii=False)}"] if stages else []
    return other_tokens + merged


def _flatten_stage(stage: dict[str, Any]) -> dict[str, Any]:
    """Key a stage's values as the command line does. An option's value may itself be a dict."""
    options = {}
    for group, values in stage.items():
        if "." in group or not isinstance(values, dict):
            options[group] = values
            continue
        inner = {k: v for k, v in values.items() if k != "init_args"} | values.get("init_args", {})
        options |= {f"{group}.{key}".removesuffix(".class_path"): v for key, v in inner.items()}
    return options
