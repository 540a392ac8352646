"""A run's directory: its files, and the checks that prevent overwriting another run."""

import itertools
import json
import secrets
import zlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from heatbox.errors import HeatboxError
from heatbox.io.atomic import read_json, write_json, write_text
from heatbox.io.paths import BEST_CHECKPOINT, CURVES_FILE, LAST_CHECKPOINT
from heatbox_cli.config.path_options import DATA_PATH_OPTIONS
from heatbox_cli.config.recipes import read_settings

FORMAT_VERSION = 1
# These change how a run is executed or logged, but not its weights.
_NONESSENTIAL_OPTIONS = (
    "data.workers", "data.cache", "data.download", "pictures.", "report.", "trainer.logger",
    "trainer.log_every_n_steps", "trainer.enable_progress_bar", "trainer.enable_model_summary",
    "trainer.profiler", "trainer.accelerator",
)  # fmt: skip
_FREE_FORM_OPTIONS = ("data.augment", "stages.")  # mappings whose keys the user chooses
_INPUT_NAMES = dict.fromkeys(("data_id", "content_id", "boxes_id"), "its images or labels")

Config = dict[str, Any]
DataIds = dict[str, int | None]  # digests of a run's inputs, by their keys in run.json


def flatten_config(config: Config, prefix: str = "") -> Config:
    """Key a config's values as the command line does."""
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flatten_config(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_essential_options(config: Config) -> Config:
    """Return the flattened options that can affect a run's weights."""
    options = flatten_config(config)
    return {k: v for k, v in options.items() if not k.startswith(_NONESSENTIAL_OPTIONS)}


def get_default_run_path(name: str, config: Config, wandb_id: str | None) -> Path:
    """Return the same directory for one command on every rank, until its run has finished."""
    identity = sorted(get_essential_options(config).items()), wandb_id
    stem = f"runs/{name}-{zlib.crc32(repr(identity).encode()):08x}"
    suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
    return next(path for s in suffixes if not RunDirectory(path := Path(stem + s)).finished)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / BEST_CHECKPOINT, path / LAST_CHECKPOINT
        self.visualization_directory = path / "pictures"
        self._state_path, self._config_path = path / "run.json", path / "config.yaml"
        self._metrics_path, self._curves_path = path / "metrics.json", path / CURVES_FILE

    @classmethod
    def open_existing(cls, path: Path) -> RunDirectory:
        run = cls(path)
        if not run._state_path.is_file():
            raise HeatboxError(f"{path} is not a run directory: `heatbox fit` creates one")
        return run

    @classmethod
    def find_for_model(cls, model_path: Path) -> RunDirectory | None:
        """Return the run whose directory or checkpoint `model_path` is, if any."""
        model_path = model_path.expanduser().absolute()
        run = cls(model_path.parent.parent if model_path.is_file() else model_path)
        return run if run._state_path.is_file() else None

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = read_json(self._state_path, dict)
        if state.get("format_version", 0) > FORMAT_VERSION:
            raise HeatboxError(f"{self.path} was written by a newer heatbox")
        return state

    @property
    def finished(self) -> bool:
        return bool(self.state.get("finished"))

    @property
    def config(self) -> Config:
        return read_settings(self._config_path)

    @property
    def metrics(self) -> dict[str, float]:
        return dict(read_json(self._metrics_path, dict))

    @property
    def curves(self) -> list[dict[str, float]]:
        return list(read_json(self._curves_path, list))

    def validate_same_run(self, config: Config, data_ids: DataIds) -> None:
        """Raise `HeatboxError` if `fit` would overwrite another run's results or a user's files."""
        if not self._state_path.exists():
            files = self._config_path, self._metrics_path, self._curves_path
            for path in (*files, self.best.parent, self.visualization_directory):
                if path.exists():
                    raise HeatboxError(f"{path} is not from heatbox: choose another --run_dir")
            return
        has_results = self.finished or self.best.exists() or self.last.exists()
        if has_results and (changes := self._list_changes(config, data_ids)):
            raise HeatboxError(
                f"{self.path} contains a different run ({', '.join(changes[:4])}): "
                "choose another --run_dir"
            )

    def _list_changes(self, config: Config, data_ids: DataIds) -> list[str]:
        old, new = get_essential_options(self.config), get_essential_options(config)
        state = self.state  # which lacks the digests that are newer than the run
        changed_ids = [key for key, digest in data_ids.items() if state.get(key, digest) != digest]
        if "data_id" not in changed_ids and data_ids["data_id"] is not None:
            old = {k: v for k, v in old.items() if k not in DATA_PATH_OPTIONS}  # it may have moved
        # Ignore options that heatbox has added or removed since the run started.
        keys = [k for k in old | new if (k in old and k in new) or k.startswith(_FREE_FORM_OPTIONS)]
        changes = [f"{key} was {old.get(key)}" for key in keys if old.get(key) != new.get(key)]
        inputs = (_INPUT_NAMES.get(key, f"model.{key.removesuffix('_id')}") for key in changed_ids)
        return changes or [f"the content of {name} has changed" for name in dict.fromkeys(inputs)]

    def start(self, config: Config, data_ids: DataIds, wandb_id: str | None) -> None:
        """Write the state of a new run, or update that of the run to resume."""
        is_started = self._config_path.exists() and self._state_path.exists()
        if not is_started or self._list_changes(config, data_ids):
            state = {"format_version": FORMAT_VERSION, "wandb_id": wandb_id or secrets.token_hex(5)}
            write_json(self._state_path, state | data_ids | {"finished": False})
        elif data_ids.keys() - self.state.keys():
            write_json(self._state_path, self.state | data_ids)
        write_text(self._config_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def mark_finished(self) -> None:
        write_json(self._state_path, self.state | {"finished": True})

    def write_metrics(self, split: str, results: dict[str, float], settings: Config) -> None:
        """Replace the metrics of `split`, and append them with `settings` to the history."""
        others = {k: v for k, v in self.metrics.items() if not k.startswith(f"{split}/")}
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "metrics": results}
        history_path = self.path / "metrics_history.jsonl"
        history = history_path.read_text(encoding="utf-8") if history_path.exists() else ""
        write_text(history_path, history + json.dumps(entry | settings) + "\n")
        write_json(self._metrics_path, others | results)
