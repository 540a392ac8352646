"""Restores a run from its directory, to evaluate or analyze it."""

from pathlib import Path

from pytorch_lightning import Callback

from heatbox.checkpoint.migrations import METADATA_KEY
from heatbox.checkpoint.serialization import read_checkpoint
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox_cli.config.recipes import find_configs
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.training.lightning_cli import HARDWARE_OPTIONS, HeatboxCLI
from heatbox_cli.training.trust import parse_run_config
from lightning_modules import Method

# A run is often evaluated on other hardware, and its training limits must not truncate a split.
_DISCARDED_OPTIONS = (*HARDWARE_OPTIONS, "limit_val_batches", "limit_test_batches")


def restore_run(
    run: RunDirectory,
    command: str,
    overrides: list[str],
    trust_code: bool,
    checkpoint_path: Path | None = None,
    *callbacks: Callback,
) -> HeatboxCLI:
    """Build a run's module, DataModule and Trainer, with `best.ckpt` or `checkpoint_path`."""
    config, checkpoint = run.config, read_checkpoint(checkpoint_path or run.best)
    if checkpoint_path and "hyper_parameters" not in checkpoint:
        raise HeatboxError(f"{checkpoint_path} is not a run's checkpoint, so it can only predict")
    with wrap_read_errors(run.path / "config.yaml", KeyError, AttributeError, TypeError):
        if checkpoint_path:  # it may be from another run
            settings = config["model"].get("init_args", {})
            settings |= {k: v for k, v in checkpoint["hyper_parameters"].items() if k in settings}
        trainer = config.get("trainer", {})
        config["trainer"] = {k: v for k, v in trainer.items() if k not in _DISCARDED_OPTIONS}
    overrides = find_configs(overrides)[0]
    cli = parse_run_config(run, command, config, overrides, trust_code, bool(checkpoint_path))
    cli.build(run, *callbacks)
    cli.model.restore_checkpoint(checkpoint)
    if isinstance(model := cli.model, Method):
        # A threshold that was selected for other maps or scores does not carry over.
        stored, current = checkpoint[METADATA_KEY]["settings"], model.network.settings
        model.is_threshold_selected &= all(current.get(k, v) == v for k, v in stored.items())
    return cli
