"""Visual question answering, with a map for the answer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from heatbox.checkpoint import serialization as checkpoints
from heatbox.interfaces import QuestionData
from heatbox.losses.classification import label_loss
from heatbox.metrics.evaluator import CompositeEvaluator, EvaluationResult, Evaluator
from heatbox.metrics.localization import PredictionOutput
from heatbox.metrics.means import VQAEvaluator
from heatbox.networks import VQANetwork
from heatbox.optim.factory import OptimizerName
from heatbox.records import Batch, Classes
from lightning_modules.method import Method


class VQA(Method):
    """A softmax over the answers, on the question's words and a frozen backbone's pooled features.

    Args:
        backbone: Any timm CNN or ViT.
        pretrained: Use the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        image_size: The side length that images are resized to.
        output_stride: 8 or 16 enlarges the feature map by dilation, if the backbone supports it.
        cut: Drop this many last stages (blocks of a ViT), for larger maps.
        positive_weights: Exclude negative weights from the maps. Scores do not change.
        optimizer: SGD has Nesterov momentum 0.9.
        lr: The peak learning rate.
    """

    network: VQANetwork
    answers_questions = True

    def __init__(
        self,
        backbone: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        weights: str | None = None,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        positive_weights: bool = False,
        optimizer: OptimizerName = "adamw",
        lr: float = 0.003,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer=optimizer, lr=lr, **kwargs)
        self.save_hyperparameters(logger=False)
        self._vocabulary: list[str] = []  # from a checkpoint, or else from the data

    def build_network(self, classes: Classes, pretrained: bool) -> VQANetwork:
        if not self._vocabulary:
            assert isinstance(self.data, QuestionData)
            self._vocabulary = self.data.vocabulary
        settings = self.get_network_settings(VQANetwork, pretrained)
        return VQANetwork(classes, words=self._vocabulary, **settings)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._vocabulary = checkpoints.get_stored_setting(checkpoint, "words")
        super().on_load_checkpoint(checkpoint)

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network.logits(self.get_features(batch), batch.questions)
        return label_loss(logits, batch.targets, multilabel=False)

    def create_evaluator(self) -> Evaluator[PredictionOutput]:
        return CompositeEvaluator(super().create_evaluator(), VQAEvaluator())

    def finalize_result(self, result: EvaluationResult) -> EvaluationResult:
        # With few answers, the top five would include the class of rare answers. That class is
        # never predicted, so its cross-entropy is unbounded.
        metrics = {name: v for name, v in result.metrics.items() if not name.startswith("top5")}
        return super().finalize_result(replace(result, metrics=metrics, loss=None))
