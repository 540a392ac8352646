"""The base of few-shot and zero-shot Relation Networks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from heatbox.checkpoint.migrations import METADATA_KEY
from heatbox.data.class_splits import validate_novel_classes
from heatbox.errors import HeatboxError
from heatbox.interfaces import ClassSplitData
from heatbox.metrics.evaluator import EvaluationResult
from heatbox.metrics.gathering import GatheringEvaluator
from heatbox.networks import RelationNetwork
from heatbox.networks.layers.relation_module import Metric, compute_cosine_logits
from heatbox.networks.relation import Objective
from heatbox.optim.factory import OptimizerName
from heatbox.records import Batch
from lightning_modules.classifier import Classifier


class MetricLearner(Classifier, ABC):
    """Compares each query's embedding with a prototype of each class.

    Args:
        metric: "relation": the learned module. "euclidean" or "cosine": a Prototypical Network.
        objective: "squared_error" is the paper's, on each score's sigmoid.
        relation_weight: The weight of that loss.
        cosine_weight: The weight of an auxiliary cosine loss, which speeds up the embedding.
        optimizer: SGD has Nesterov momentum 0.9.
        lr: The peak learning rate.
    """

    network: RelationNetwork
    data: ClassSplitData

    def __init__(
        self,
        metric: Metric = "relation",
        objective: Objective = "cross_entropy",
        relation_weight: float = 1.0,
        cosine_weight: float = 0.0,
        optimizer: OptimizerName = "adamw",
        lr: float = 0.001,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer=optimizer, lr=lr, **kwargs)
        self.save_hyperparameters(logger=False)
        self.validate_loss_weights()
        self._validated_on: list[str] = []  # the ids of the validation classes
        if objective == "squared_error" and metric != "relation":
            raise HeatboxError(f"objective=squared_error needs the relation metric, got {metric}")

    @abstractmethod
    def score_split(self, outputs: Tensor) -> EvaluationResult:
        """Score `self.split` from the concatenated results of `compute_outputs`."""

    @abstractmethod
    def compute_outputs(self, batch: Batch) -> Tensor:
        """Return a tensor of shape (B, ...) for `score_split`."""

    def setup(self, stage: str) -> None:
        super().setup(stage)
        classes, class_split, trainer = (
            self.data.source_classes,
            self.data.class_split,
            self.trainer,
        )
        option = "limit_test_batches" if stage == "test" else "limit_val_batches"
        limit = trainer.limit_test_batches if stage == "test" else trainer.limit_val_batches
        if limit and not (trainer.fast_dev_run or (limit == 1 and isinstance(limit, float))):  # type: ignore[attr-defined]
            # Samples are sorted by class, so the first batches are not representative.
            raise HeatboxError(f"trainer.{option} must be unset for this method, got {limit}")
        if stage == "fit":
            self._validated_on = list(classes.select(class_split["val"]).ids)
        elif stage == "test":
            validate_novel_classes(classes, class_split, "test", self._validated_on, "validated")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[METADATA_KEY]["validated_on"] = self._validated_on

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._validated_on = checkpoint[METADATA_KEY]["validated_on"]

    def compute_loss_terms(
        self, prototypes: Tensor, queries: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        logits = self.network.compare(prototypes, queries)
        terms = {"relation": self.compute_objective(logits, labels)}
        if self.hparams["cosine_weight"] and self.hparams["metric"] == "relation":
            cosine_logits = compute_cosine_logits(prototypes, queries).float()
            terms["cosine"] = cross_entropy(cosine_logits, labels)
        return terms

    def compute_objective(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.hparams["objective"] == "cross_entropy":
            return cross_entropy(logits, labels)
        return mse_loss(logits.sigmoid(), one_hot(labels, logits.shape[1]).float())

    def create_evaluator(self) -> GatheringEvaluator:
        sample_count = len(self.data.samples[self.split])
        return GatheringEvaluator(sample_count, self.trainer.world_size, self.score_split)

    def evaluate_batch(self, batch: Batch) -> Tensor | None:
        return self.compute_outputs(batch).cpu() if len(batch) else None

    def on_validation_epoch_end(self) -> None:
        with self.trainer.precision_plugin.forward_context():  # `score_split` runs the network
            super().on_validation_epoch_end()
