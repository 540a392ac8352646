"""The base of all modules: the training step, the evaluation loop and checkpoint hooks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from heatbox.checkpoint import serialization as checkpoints
from heatbox.checkpoint.migrations import METADATA_KEY
from heatbox.errors import HeatboxError
from heatbox.metrics.evaluator import CompositeEvaluator, EvaluationResult, Evaluator
from heatbox.networks import SerializableModule
from heatbox.optim.factory import OptimizerName, create_cosine_scheduler, create_optimizer
from heatbox.records import Split
from heatbox.utils.distributed import get_run_seed
from heatbox.utils.hashing import compute_fingerprint


class Learner(LightningModule, ABC):
    """Trains `network` on `loss`, and evaluates it with the `Evaluator` of `create_evaluator`.

    Args:
        optimizer: SGD has Nesterov momentum 0.9.
        lr: The peak learning rate of new layers.
        backbone_lr: The peak learning rate of a trainable backbone; by default `lr` / 10.
        weight_decay: Applied to weights, not to biases or norms.
        warmup: The fraction of steps with learning rate warmup, before the cosine decay.
    """

    network: SerializableModule
    stage_names: tuple[str, ...] = ()

    def __init__(
        self,
        optimizer: OptimizerName = "sgd",
        lr: float = 0.01,
        backbone_lr: float | None = None,
        weight_decay: float = 1e-4,
        warmup: float = 0.05,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        # None until it is built. The annotation omits that, since no step runs before then.
        self.network = None  # type: ignore[assignment]
        self.is_threshold_selected = False  # for the current weights
        self.is_selecting_threshold = False  # in the current evaluation
        self.evaluation = EvaluationResult()  # the latest
        self.results: dict[str, float] = {}  # its metrics, as SPLIT/name

    @abstractmethod
    def loss(self, batch: Any) -> Tensor | dict[str, Tensor]:
        """Return the loss, or its terms, which are logged and weighted by options NAME_weight."""

    @property
    def trains(self) -> bool:
        """Whether the module has anything to train. If False, `fit` only validates."""
        return True

    @property
    def split(self) -> Split:
        """The split that is being evaluated."""
        return "test" if self.trainer.testing else "val"

    def check(self, data: Any) -> None:
        """Raise `HeatboxError` if the DataModule or a pretrained component is incompatible."""

    def missing_stages(self) -> dict[str, dict[str, Any]]:
        """Return the recipe stages that must run first, each with its required options."""
        return {}

    def receive(self, stage: str, network: SerializableModule) -> None:
        """Store the `network` that one of `missing_stages` has trained."""
        raise NotImplementedError

    def create_evaluator(self) -> Evaluator[Any]:
        """Return the evaluator for the evaluation that is starting."""
        return CompositeEvaluator()

    def evaluate_batch(self, batch: Any) -> Any:
        """Return the output for `batch` that the evaluator and the callbacks receive."""

    def finalize_result(self, result: EvaluationResult) -> EvaluationResult:
        """Apply or edit the evaluator's `result` before it is logged."""
        return result

    def restore_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Build and load `network` without a Trainer. Subclasses extend `on_load_checkpoint`.

        Raises:
            HeatboxError: `checkpoint` is incompatible with this module's options.
        """
        self.on_load_checkpoint(checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = checkpoints.serialize_network(self.network)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        checkpoints.restore_state(self.network, checkpoint)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        names = ("optimizer", "lr", "backbone_lr", "weight_decay")
        optimizer = create_optimizer(self, *(self.hparams[name] for name in names))
        steps = self.trainer.estimated_stepping_batches
        schedule = create_cosine_scheduler(optimizer, steps, self.hparams["warmup"])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        # Checkpoints store no RNG state, so dropout is reseeded from the seed, epoch and rank.
        torch.manual_seed(compute_fingerprint(get_run_seed(), self.current_epoch, self.global_rank))

    def training_step(self, batch: Any) -> Any:
        terms = self.loss(batch)
        if isinstance(terms, Tensor):
            return terms
        if missing := [f"{name}_weight" for name in terms if f"{name}_weight" not in self.hparams]:
            raise HeatboxError(f"loss terms need constructor options, and {missing[0]} is missing")
        total = sum(self.hparams[f"{name}_weight"] * term for name, term in terms.items())
        return {"loss": total, "terms": {name: term.detach() for name, term in terms.items()}}

    def on_validation_epoch_start(self) -> None:
        self._evaluator = self.create_evaluator()

    def validation_step(self, batch: Any, batch_idx: int = 0) -> Any:
        output = self.evaluate_batch(batch)
        self._evaluator.update(output, batch)
        return output

    def on_validation_epoch_end(self) -> None:
        self.evaluation = self.finalize_result(self._evaluator.compute())
        self._evaluator.reset()  # releases the accumulated outputs
        self._log_results()

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int = 0) -> Any:
        # As in Lightning, an override of `validation_step` may omit `batch_idx`.
        takes_index = len(signature(self.validation_step).parameters) > 1
        return self.validation_step(*((batch, batch_idx) if takes_index else (batch,)))

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def validate_loss_weights(self) -> None:
        for name, value in self.hparams.items():
            if name.endswith("_weight") and not value >= 0:
                raise HeatboxError(f"{name} must be at least 0, got {value}")

    def _log_results(self) -> None:
        split, loss, function = self.split, self.evaluation.loss, self.trainer.state.fn
        self.results = {f"{split}/{name}": value for name, value in self.evaluation.metrics.items()}
        losses = {f"{split}/loss": loss} if self.results and loss is not None else {}
        # Lightning's own step lags by one. Validation outside `fit` must not extend the curves.
        step = {"step": float(self.global_step)} if function == TrainerFn.FITTING else {}
        skip_loggers = self.loggers and function == TrainerFn.VALIDATING
        self.log_dict(self.results | losses | step, logger=False if skip_loggers else None)
