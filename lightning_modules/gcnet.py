"""Geometry-constrained localization."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from heatbox.checkpoint import serialization as checkpoints
from heatbox.checkpoint.factory import load_classifier
from heatbox.checkpoint.migrations import METADATA_KEY
from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.losses.classification import compute_negative_entropy, label_loss
from heatbox.metrics.evaluator import EvaluationResult
from heatbox.networks import GCNetwork, LearnedGenerator, SerializableModule
from heatbox.networks.backbone import get_pretrained_config
from heatbox.networks.base import FrozenModule
from heatbox.networks.gcnet import Classifier, Head
from heatbox.networks.mask_generators import AnalyticGenerator, ArctanGenerator
from heatbox.protocol.metric_names import ERROR_RATES, get_collapse_warnings
from heatbox.records import Batch, Classes, Prediction
from heatbox.shapes import ShapeKind
from lightning_modules.method import Method

_MAP_ONLY_METRICS = ("threshold", "top5_loc_heuristic")


class GCNet(Method):
    """A detector predicts a shape, and a frozen classifier scores its inside and its outside.

    Args:
        backbone: The detector's backbone: a timm name, best with its tag.
        pretrained: Start from the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        frozen: Train only the detector's head, so that its features can be cached.
        image_size: The side that images are resized to. The classifier uses its own input size.
        output_stride: 8 or 16 enlarges the feature map by dilation, if the backbone supports it.
        cut: Drop this many last stages of the backbone (blocks of a ViT).
        head: "moments": the shape with the mean and covariance of learned spatial weights.
            "pooled": the paper's linear layer on averaged features.
        selectivity: For "moments": the score threshold of a position, in standard deviations
            above its image's mean. Increase it for smaller objects.
        shape: The kind of shape that the detector predicts.
        classifier: A CAM run, its checkpoint, or the name of a timm ImageNet classifier. By
            default the recipe's `classifier` stage trains one.
        generator: The mask generator. "analytic": a formula with a blurred edge. "arctan": the
            paper's formula. "learned": a network, pretrained and frozen.
        generator_run: A run or checkpoint of a learned generator. By default the recipe's
            `generator` stage trains one.
        softness: The edge width of the analytic mask, as a fraction of the image side.
        area_weight: The weight of the shape's normalized width times height.
        object_weight: The weight of the classifier's cross-entropy on the masked object.
        background_weight: The weight of its negative entropy on the masked background.
    """

    network: GCNetwork
    stage_names = ("classifier", "generator")

    def __init__(
        self,
        backbone: str = "vit_small_patch14_dinov2.lvd142m",
        pretrained: bool = True,
        weights: str | None = None,
        frozen: bool = True,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        head: Head = "moments",
        selectivity: float = 1.2,
        shape: ShapeKind = "rectangle",
        classifier: str | None = None,
        generator: Literal["analytic", "arctan", "learned"] = "analytic",
        generator_run: str | None = None,
        softness: float = 0.02,
        area_weight: float = 2.5,
        object_weight: float = 1.0,
        background_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(threshold="paper", **kwargs)
        self.save_hyperparameters(logger=False)
        self.validate_loss_weights()
        if not softness > 0:
            raise HeatboxError(f"softness must be greater than 0, got {softness}")
        if generator_run and generator != "learned":
            raise HeatboxError(f"generator_run needs --model.generator learned, got {generator}")
        self._components: dict[str, Any] = {}  # in a dict, the classifier is not a submodule
        self.generator: nn.Module | None = None
        if generator == "analytic":
            self.generator = AnalyticGenerator(shape, softness)
        elif generator == "arctan":
            self.generator = ArctanGenerator(shape)

    def check(self, data: ImageData) -> None:
        super().check(data)
        data.classes.validate_class_count("GC-Net")
        if data.classes.multilabel:
            raise HeatboxError("GC-Net localizes one object per image, got multi-label data")
        if self.has_network:
            return
        get_pretrained_config(self.hparams["backbone"])  # reject a bad name before the stages run
        if (name := self.hparams["classifier"]) and "classifier" not in self._components:
            self.receive("classifier", load_classifier(name, data.classes))
        if (path := self.hparams["generator_run"]) and self.generator is None:
            network = checkpoints.load_module(
                Path(path), LearnedGenerator, "a learned mask generator"
            )
            self.receive("generator", network)

    def missing_stages(self) -> dict[str, dict[str, Any]]:
        stages: dict[str, dict[str, Any]] = {}
        if "classifier" not in self._components:
            stages["classifier"] = {}
        if self.generator is None:
            stages["generator"] = {"model.shape": self.hparams["shape"]}
        return stages

    def receive(self, stage: str, network: SerializableModule) -> None:
        if stage == "classifier" and isinstance(network, Classifier):
            self._components[stage] = network
        elif stage == "generator" and isinstance(network, LearnedGenerator):
            if network.kind != (shape := self.hparams["shape"]):
                raise HeatboxError(f"the generator's shape must be {shape}, got {network.kind}")
            self.generator = FrozenModule(network)
        else:
            raise HeatboxError(f"a {type(network).__name__} cannot be GC-Net's {stage}")

    def build_network(self, classes: Classes, pretrained: bool) -> GCNetwork:
        if missing := list(self.missing_stages()):
            option = {"classifier": "classifier", "generator": "generator_run"}[missing[0]]
            raise HeatboxError(f"GC-Net has no {missing[0]}: set {option}, or use `heatbox fit`")
        settings = self.get_network_settings(GCNetwork, pretrained) | self._components
        return GCNetwork(classes, **settings)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if isinstance(self.generator, FrozenModule):
            checkpoint[METADATA_KEY]["generator"] = self.generator.module.get_config()

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        metadata = checkpoint[METADATA_KEY]
        self._components["classifier"] = checkpoints.get_stored_setting(checkpoint, "classifier")
        if self.generator is None and "generator" in metadata:
            self.receive("generator", SerializableModule.from_config(metadata["generator"]))
        super().on_load_checkpoint(checkpoint)
        assert self.generator is not None
        checkpoints.restore_state(self.generator, checkpoint, "generator")

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        coefficients = self.network.detect(self.get_features(batch))
        terms = {"area": coefficients[:, 2:4].prod(1).mean()}
        loss_functions = {
            "object": lambda logits: label_loss(logits, batch.targets, multilabel=False),
            "background": compute_negative_entropy,
        }
        masked = zip(loss_functions, self._apply_masks(batch, coefficients), strict=True)
        if inputs := {name: images for name, images in masked if self.hparams[f"{name}_weight"]}:
            all_logits = self.network.classify(torch.cat(list(inputs.values()))).split(len(batch))
            for name, logits in zip(inputs, all_logits, strict=True):
                terms[name] = loss_functions[name](logits)
        return terms

    def predict(self, batch: Batch) -> Prediction:
        prediction = super().predict(batch)
        coefficients = torch.tensor([shape[1:] for shape in prediction.shapes or []])
        views = torch.stack(self._apply_masks(batch, coefficients.to(self.device)), 1)
        return replace(prediction, views=views.round().clamp(0, 255).byte())

    def finalize_result(self, result: EvaluationResult) -> EvaluationResult:
        metrics = {name: v for name, v in result.metrics.items() if name not in _MAP_ONLY_METRICS}
        metrics |= {
            rate: 1 - metrics[name] for rate, name in ERROR_RATES.items() if name in metrics
        }
        return super().finalize_result(replace(result, metrics=metrics))

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and self.trainer.is_global_zero:
            for warning in get_collapse_warnings(self.results):
                self.print(f"Epoch {self.current_epoch}: {warning}")

    def _apply_masks(self, batch: Batch, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        assert batch.images is not None
        assert self.generator is not None
        pixels = self.network.resize_for_classifier(batch.images)
        return self.network.split(pixels, self.generator(coefficients, pixels.shape[-1]))
