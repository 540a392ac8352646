"""The base of R-CNN's two stages: the network options and evaluation by mAP."""

from abc import ABC
from collections.abc import Sequence
from typing import Any, Literal

from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.metrics.detection import DetectionEvaluator
from heatbox.metrics.evaluator import Evaluator
from heatbox.metrics.localization import PredictionOutput
from heatbox.networks import RCNNNetwork
from heatbox.networks.rcnn import RegionKind
from heatbox.records import Classes, Sample
from lightning_modules.method import Method

# The options that RCNN passes on to its fine-tuning stage.
DETECTOR_OPTIONS = (
    "backbone", "pretrained", "weights", "frozen", "image_size", "output_stride", "cut", "regions",
    "warp_size", "proposals", "search_size", "search_seed", "head_channels", "grid", "width",
    "dropout", "nms_iou", "voting", "detections", "threshold",
)  # fmt: skip


def _validate_boxes(samples: Sequence[Sample]) -> None:
    """Reject labels without a bounding box, whose objects would be trained as background."""
    if invalid := [s for s in samples if not all(map(s.boxes, s.labels))]:
        raise HeatboxError(
            "a detector needs a bounding box for every label, got labels with no boxes in "
            f"{len(invalid)} image(s), such as {invalid[0].path}"
        )


class Detector(Method, ABC):
    """Scores selective search proposals, and trains on ground truth bounding boxes.

    Args:
        backbone: Any timm CNN or ViT.
        pretrained: Start from the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        frozen: Fine-tune only the head, so that the backbone's features can be cached.
        image_size: The side length that images are resized to.
        output_stride: 8 or 16 enlarges the feature map by dilation, if the backbone supports it.
        cut: Drop this many last stages, for larger maps on any CNN.
        regions: "pool": one forward pass per image, then RoI pooling. "warp": one forward pass
            per proposal, as in the paper.
        warp_size: The side length of a warped proposal, including 16 pixels of context per side.
        proposals: The maximum number of proposals per image.
        search_size: The longer image side for selective search. Increase it for small objects.
        search_seed: The seed of the proposal order.
        head_channels: The feature map is reduced to this many channels before RoI pooling.
        grid: The output size of RoI pooling, in cells per side.
        width: The width of fc6 and fc7.
        dropout: The rate after fc6 and fc7. Feature map channels are dropped at half this rate.
        nms_iou: The IoU threshold of per-class non-maximum suppression.
        voting: Replace each remaining box by the score-weighted mean of the boxes that overlap it.
        detections: The maximum number of detections per image.
        threshold: The minimum score that `predict` reports. "validation": the one with the best
            validation F1. Average precision does not depend on it.
    """

    network: RCNNNetwork

    def __init__(
        self,
        backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m",
        pretrained: bool = True,
        weights: str | None = None,
        frozen: bool = True,
        image_size: int = 392,
        output_stride: int | None = None,
        cut: int = 0,
        regions: RegionKind = "pool",
        warp_size: int = 224,
        proposals: int = 2000,
        search_size: int = 500,
        search_seed: int = 0,
        head_channels: int = 48,
        grid: int = 6,
        width: int = 512,
        dropout: float = 0.2,
        nms_iou: float = 0.4,
        voting: bool = True,
        detections: int = 100,
        threshold: float | Literal["validation"] = "validation",
        **kwargs: Any,
    ) -> None:
        super().__init__(threshold, **kwargs)
        self.save_hyperparameters(logger=False)

    def check(self, data: ImageData) -> None:
        super().check(data)
        for split, samples in data.samples.items():
            _validate_boxes(data.annotated_train_samples if split == "train" else samples)
        if data.has_spatial_transform():
            raise HeatboxError(
                "a detector's boxes are not transformed: data.zoom must be 1, and data.augment "
                "must only change color. Fine-tuning applies horizontal flips itself."
            )

    def build_network(self, classes: Classes, pretrained: bool) -> RCNNNetwork:
        return RCNNNetwork(classes, **self.get_network_settings(RCNNNetwork, pretrained))

    def create_evaluator(self) -> Evaluator[PredictionOutput]:
        return DetectionEvaluator(self.network.rule, self.is_selecting_threshold)
