"""Zero-shot classification."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heatbox.checkpoint.serialization import get_stored_setting
from heatbox.errors import HeatboxError
from heatbox.interfaces import AttributeData, ImageData
from heatbox.metrics.evaluator import EvaluationResult
from heatbox.metrics.zero_shot import ZeroShotScores
from heatbox.networks import ZeroShotNetwork
from heatbox.records import Batch, Classes, Comparison
from lightning_modules.metric_learner import MetricLearner


class ZeroShot(MetricLearner):
    """Compares frozen image features with embedded attributes, to classify unseen classes.

    Args:
        backbone: A timm name, best with its tag. It stays frozen.
        pretrained: Use the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        image_size: The side length that images are resized to.
        attribute_width: The hidden width of the attribute encoder. 0 makes it linear.
        dropout: Applied to the attributes.
        relation_width: The width of the relation module's first two layers.
        hidden: The width of its third layer.
        seen_penalty: Subtracted from the logits of seen classes in generalized zero-shot
            evaluation. By default, the value with the best harmonic mean in validation.
    """

    network: ZeroShotNetwork
    data: AttributeData

    def __init__(
        self,
        backbone: str = "vit_small_patch14_dinov2.lvd142m",
        pretrained: bool = True,
        weights: str | None = None,
        image_size: int = 224,
        attribute_width: int = 0,
        dropout: float = 0.0,
        relation_width: int = 256,
        hidden: int = 8,
        seen_penalty: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters(logger=False)
        self._columns: list[str] = []  # attribute names, from a checkpoint or else the data

    def check(self, data: ImageData) -> None:
        if not isinstance(data, AttributeData):
            raise HeatboxError(
                "ZeroShot needs attributes: data must be datamodules.CUBAttributes or "
                f"FolderAttributes, got {type(data).__name__}"
            )
        super().check(data)
        self._columns = self._columns or list(data.attribute_table.columns)
        if not self.has_network:
            return
        values = torch.from_numpy(data.attribute_table.select_columns(self._columns))
        seen = set(self.network.seen.nonzero().flatten().tolist())
        if changed := seen ^ data.class_split["train"]:
            raise HeatboxError(
                "the seen classes must be those that the model was trained on: "
                f"{data.classes.names[min(changed)]!r} has changed between seen and unseen"
            )
        self.network.attributes.copy_(values)

    def setup(self, stage: str) -> None:
        is_new = not self.has_network
        super().setup(stage)
        if is_new:
            seen = sorted(self.data.class_split["train"])
            self.network.set_attributes(torch.from_numpy(self.data.attribute_table.values), seen)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._columns = get_stored_setting(checkpoint, "columns")
        super().on_load_checkpoint(checkpoint)
        self.is_threshold_selected = True

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.is_threshold_selected = False

    def build_network(self, classes: Classes, pretrained: bool) -> ZeroShotNetwork:
        settings = self.get_network_settings(ZeroShotNetwork, pretrained)
        settings["columns"] = self._columns
        return ZeroShotNetwork(classes, **settings)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        seen = self.network.seen
        prototypes, labels = self.network.compute_prototypes(seen), batch.targets[:, seen].argmax(1)
        return self.compute_loss_terms(prototypes, self.get_features(batch), labels)

    def compute_outputs(self, batch: Batch) -> Tensor:
        return self.network.compare(
            self.network.compute_prototypes(slice(None)), self.get_features(batch)
        )

    def score_split(self, outputs: Tensor) -> EvaluationResult:
        labels = torch.tensor([sample.labels[0] for sample in self.data.samples[self.split]])
        scores = ZeroShotScores(outputs, labels, self.network.seen.cpu())
        if (fixed_penalty := self.hparams["seen_penalty"]) is not None:
            self.network.seen_penalty.fill_(fixed_penalty)
        elif self.split == "val" and not self.is_threshold_selected:
            self.network.seen_penalty.fill_(scores.select_penalty())
        # The loss and the visualization cover the unseen classes, if there are any.
        columns = (scores.unseen if scores.unseen.any() else self.network.seen.cpu()).nonzero()[
            :, 0
        ]
        rows = torch.isin(labels, columns).nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        logits, targets = outputs[rows][:, columns], torch.searchsorted(columns, labels[rows])
        names = [self.network.classes.names[label] for label in columns]
        probabilities = self.network.build_prediction(logits).compute_scores()
        return EvaluationResult(
            scores.compute_metrics(float(self.network.seen_penalty)),
            float(self.compute_objective(logits, targets)),
            comparisons=[Comparison(names, [], rows.tolist(), targets.tolist(), probabilities)],
        )
