"""The shipped recipes and overlays, by name."""

from pathlib import Path
from typing import Any

from heatbox.errors import HeatboxError, format_suggestion
from heatbox.io.readers import read_yaml

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def list_shipped_configs() -> dict[str, Path]:
    paths = sorted(CONFIGS.glob("*/*.yaml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def list_recipes() -> list[str]:
    names = list_shipped_configs()
    return [name for name in names if not name.startswith(("overlays/", "sweeps/"))]


def find_config(name: str) -> Path:
    """Return the file at the path `name`, or else the shipped config of that name."""
    if Path(name).is_file():
        return Path(name)
    shipped_configs = list_shipped_configs()
    key = name.removeprefix("configs/").removesuffix(".yaml")
    if key not in shipped_configs:
        hint = format_suggestion(key, shipped_configs) or f" Shipped: {', '.join(shipped_configs)}"
        raise HeatboxError(f"{name} is neither a file nor a shipped recipe.{hint}")
    return shipped_configs[key]


def find_configs(arguments: list[str]) -> tuple[list[str], list[Path]]:
    """Return `arguments` with config names replaced by paths, and those paths, both in order."""
    tokens: list[str] = []
    configs = []
    for argument in arguments:
        for token in argument.split("=", 1) if argument.startswith("--config=") else [argument]:
            if tokens and tokens[-1] in ("--config", "-c") and not token.startswith("{"):
                configs.append(find_config(token))
                read_settings(configs[-1])  # the parser's own error would not name the file
                token = str(configs[-1])
            tokens.append(token)
    return tokens, configs


def read_settings(path: Path) -> dict[str, Any]:
    if not isinstance(settings := read_yaml(path), dict):
        raise HeatboxError(f"cannot read {path}: expected a mapping of settings")
    return settings
