"""Decides which code a run's `config.yaml` may import.

Any run may use heatbox's classes and some of Lightning's. Other code needs a record in the user's
state directory, which `fit` and `--trust_code` write.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

import platformdirs
from pytorch_lightning import callbacks as lightning_callbacks
from pytorch_lightning import loggers

import datamodules
import lightning_modules
from heatbox.errors import HeatboxError
from heatbox_cli.config.path_options import DATA_PATH_OPTIONS
from heatbox_cli.runs.run_directory import Config, RunDirectory, flatten_config
from heatbox_cli.training.library_internals import restrict_imports
from heatbox_cli.training.lightning_cli import HeatboxCLI

_SAFE_CLASSES = {
    lightning_modules: lightning_modules.__all__,
    datamodules: datamodules.__all__,
    loggers: ["CSVLogger", "TensorBoardLogger", "WandbLogger"],
    lightning_callbacks: [
        "DeviceStatsMonitor", "EarlyStopping", "GradientAccumulationScheduler",
        "LearningRateMonitor", "ModelCheckpoint", "ModelSummary", "RichModelSummary",
        "RichProgressBar", "StochasticWeightAveraging", "TQDMProgressBar",
    ],
}  # fmt: skip
_SAFE_PATHS = frozenset(
    f"{module_name}.{name}"
    for package, names in _SAFE_CLASSES.items()
    for name in names
    for module_name in (package.__name__, getattr(package, name).__module__)
)
_DENIED_IMPORT = re.compile(r"Importing '(.*?)' is not allowed|'(\S*)' resolves to")


def trust_run(run: RunDirectory) -> None:
    """Record that the user accepts the code that the run's current `config.yaml` names."""
    with suppress(OSError):  # with a read-only home, each command needs --trust_code
        (path := _get_record_path(run)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def parse_run_config(
    run: RunDirectory,
    command: str,
    config: Config,
    overrides: list[str],
    trust_code: bool,
    has_foreign_settings: bool = False,
) -> HeatboxCLI:
    """Parse `config`, a part of the run's, followed by the user's own `overrides`.

    Args:
        trust_code: The user has consented to whatever `config` imports.
        has_foreign_settings: `config` also has values from a checkpoint file. Trust in the run then
            covers only the packages that its own `config.yaml` names.

    Raises:
        HeatboxError: If `config` names code that is not trusted. None of it has been imported.
    """
    stored = ["--config", json.dumps(config, ensure_ascii=False, default=str)]
    is_trusted = _get_record_path(run).exists()
    if trust_code:
        trust_run(run)
    if trust_code or (is_trusted and not has_foreign_settings):
        return HeatboxCLI(command, stored + overrides)
    allowed_paths = {*_SAFE_PATHS, *(_list_packages(run.config) if is_trusted else ())}
    with restrict_imports(allowed_paths):
        with suppress(HeatboxError):
            cli = HeatboxCLI(command, stored + overrides, find_user_code=is_trusted)
            if is_trusted or not _find_unsafe_option(cli.resolved):
                return cli
        try:  # the overrides may set anything, so parse the run's settings alone
            cli = HeatboxCLI(command, stored, find_user_code=is_trusted)
        except HeatboxError as error:
            if match := _DENIED_IMPORT.search(str(error.__cause__)):
                raise _build_consent_error(run, match[1] or match[2]) from None
            raise
    if not is_trusted and (option := _find_unsafe_option(cli.resolved)):
        raise _build_consent_error(run, option)
    return HeatboxCLI(command, stored + overrides)


def _build_consent_error(run: RunDirectory, name: str) -> HeatboxError:
    return HeatboxError(
        f"the settings of {run.path} name {name}, which needs your consent: you have not fitted or "
        "trusted this run as it is. Read its config.yaml and that code, then pass --trust_code."
    )


def _find_unsafe_option(resolved_config: Config) -> str | None:
    """Return a logger option that needs trust.

    W&B's `settings` can name the server that receives the user's API key. With a `version`, the
    other loggers overwrite files in any directory.
    """
    configured = resolved_config["trainer"]["logger"]
    for logger in configured if isinstance(configured, list) else [configured]:
        if isinstance(logger, dict):
            options = logger.get("init_args", {}) | {"dict_kwargs": logger.get("dict_kwargs")}
            is_wandb = logger["class_path"].endswith(".WandbLogger")
            for name in ("dict_kwargs", "settings" if is_wandb else "version"):
                if options.get(name) is not None:
                    return f"trainer.logger.{name}"
    return None


def _list_packages(config: Config) -> set[str]:
    return set(re.findall(r'"([A-Za-z_]\w*)\.[\w.]+"', json.dumps(config, default=str)))


def _get_record_path(run: RunDirectory) -> Path:
    """The record holds for one run with one config, wherever the run or its data is moved."""
    options = {k: v for k, v in flatten_config(run.config).items() if k not in DATA_PATH_OPTIONS}
    content = json.dumps([run.state.get("wandb_id"), options], default=str).encode()
    directory = platformdirs.user_state_path("heatbox") / "trusted_runs"
    return directory / hashlib.sha256(content).hexdigest()
