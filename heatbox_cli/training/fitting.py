"""The training sequence that a run and its stages share."""

from heatbox.checkpoint.serialization import read_checkpoint
from heatbox.errors import HeatboxError
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.training.lightning_cli import HeatboxCLI


def train_and_validate(cli: HeatboxCLI, run: RunDirectory) -> None:
    """Train or resume the module, then record the validation metrics of its best weights."""
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    if model.trains:
        resume_path = run.last if run.last.exists() else None
        if resume_path:
            try:
                model.on_load_checkpoint(checkpoint := read_checkpoint(resume_path))
            except HeatboxError as error:
                raise HeatboxError(f"{error}. Delete it to restart this run.") from error
            if trainer.is_global_zero:
                print(f"Resuming {run.path} after step {checkpoint['global_step']}.")
            del checkpoint
        trainer.fit(model, datamodule=data, ckpt_path=resume_path)
    trainer.limit_val_batches = trainer.limit_val_batches or 1.0
    checkpoint_writer = cli.config_init.checkpoints
    if checkpoint_writer.validated_step != trainer.global_step:  # the final weights are unvalidated
        model.is_threshold_selected = False
        trainer.validate(model, datamodule=data, verbose=False)
        checkpoint_writer.save_if_best(trainer, model.results)
    if not trainer.strategy.broadcast(run.last.exists()):
        trainer.save_checkpoint(run.last, weights_only=False)
    model.on_load_checkpoint(read_checkpoint(run.best))
    trainer.validate(model, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        run.write_metrics("val", model.results, {"command": "fit", "config": cli.resolved})
