"""R-CNN (Girshick et al. 2014): proposals, their features, class scores and box regression."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal

import torch
from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.io.images import Preprocessing
from heatbox.maps import BoxRule
from heatbox.networks.backbone import Backbone, create_timm_model
from heatbox.networks.base import DetectionNetwork, validate_dropout, validate_minimum
from heatbox.networks.layers.linear import ClosedFormLinear
from heatbox.networks.layers.roi_extractors import WARP_MARGIN, RoIPoolExtractor, RoIWarpExtractor
from heatbox.networks.layers.roi_head import Layer, RoIHead
from heatbox.ops import boxes as geometry
from heatbox.records import Classes, Detections, Prediction

RegionKind = Literal["pool", "warp"]
Scorer = Literal["svm", "softmax"]
Regression = Literal["ridge", "learned", "none"]

DEFAULT_SCORE_RULE = BoxRule(0.5)
_POOL_CONTEXT = 1.5
_CANDIDATES_PER_DETECTION = 20  # the input of non-maximum suppression
_VOTING_IOU = 0.6
_MAX_DETECTIONS = 2000


@dataclass(frozen=True)
class DetectionPreprocessing(Preprocessing):
    search_size: int = 0

    @property
    def min_decode_size(self) -> int:
        return max(self.size, self.search_size)


class RCNNNetwork(DetectionNetwork):
    """`lightning_modules.Detector` and `RCNN` describe the arguments.

    `rule.threshold` is the minimum score of an object that `predict` reports.
    """

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        *,
        pretrained: bool | str = True,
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
        layer: Layer = "fc7",
        scorer: Scorer = "softmax",
        regression: Regression = "learned",
        nms_iou: float = 0.4,
        voting: bool = True,
        detections: int = 100,
    ) -> None:
        super().__init__(classes)
        self.keep_settings(locals())
        validate_minimum(
            1, image_size=image_size, head_channels=head_channels, grid=grid, width=width
        )
        validate_minimum(2 * WARP_MARGIN + 1, warp_size=warp_size)
        validate_dropout(dropout)
        if not 0 <= nms_iou <= 1:
            raise HeatboxError(f"nms_iou must be in [0, 1], got {nms_iou}")
        if not 1 <= detections <= _MAX_DETECTIONS:
            raise HeatboxError(f"detections must be in [1, {_MAX_DETECTIONS}], got {detections}")
        from heatbox.proposals import SelectiveSearch  # deferred, because it imports Numba

        self.search = SelectiveSearch(proposals, search_size, search_seed)
        side = warp_size if regions == "warp" else image_size
        model = create_timm_model(backbone, side, pretrained, output_stride, cut)
        self.backbone = Backbone(model, side, frozen)
        interpolation = self.backbone.preprocessing.interpolation
        self.preprocessing = DetectionPreprocessing(image_size, interpolation, search_size)
        self.regions = RoIPoolExtractor(self.backbone, _POOL_CONTEXT)
        if regions == "warp":
            self.regions = RoIWarpExtractor(self.backbone, side / (side - 2 * WARP_MARGIN))
        channels, count = self.backbone.channels, len(classes)
        self.head = RoIHead(channels, count, head_channels, grid, width, dropout)
        self.svm = ClosedFormLinear(self.head.widths[layer], count)
        self.ridge = ClosedFormLinear(self.head.widths[layer], 4 * count)
        self.rule = DEFAULT_SCORE_RULE

    def load_finetuned_weights(self, tuned: RCNNNetwork) -> None:
        """Load a fine-tuned network's backbone and head."""
        try:
            self.backbone.load_state_dict(tuned.backbone.state_dict())
        except RuntimeError as error:  # a ViT's position embedding has a fixed size
            size = tuned.backbone.preprocessing.size
            raise HeatboxError(f"its backbone was fine-tuned at a size of {size}") from error
        self.head.load_state_dict(tuned.head.state_dict())
        self.preprocessing = replace(
            self.preprocessing, interpolation=tuned.preprocessing.interpolation
        )

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        return self.regions.encode_images(images)

    def encoder_key(self, for_training: bool) -> object | None:
        if self.settings["regions"] == "warp":
            return None
        return self.backbone.key(*(self.settings[n] for n in ("backbone", "output_stride", "cut")))

    def extract_roi_features(self, source: Tensor, boxes: Tensor, *layers: Layer) -> list[Tensor]:
        """Return a (B x n, width) tensor per layer, for (B, n, 4) normalized `boxes`."""
        rois = self.regions.get_roi_inputs(source, boxes)
        return list(self.head(rois, boxes, self.regions.context, *layers))

    def extract_all_roi_features(
        self, source: Tensor, boxes: Tensor, *layers: Layer
    ) -> list[Tensor]:
        """Return an (n, width) tensor per layer for one image's (n, 4) `boxes`, in chunks."""
        chunks = boxes[None].split(self.regions.roi_chunk_size, 1)
        parts = [self.extract_roi_features(source[None], chunk, *layers) for chunk in chunks]
        return [torch.cat(layer_parts).float() for layer_parts in zip(*parts, strict=True)]

    @torch.no_grad()
    def detect(
        self, sources: Tensor, proposals: Tensor, known_labels: Sequence[Sequence[int]] = ()
    ) -> Prediction:
        """An image's logit for a class is that of its best region."""
        logits, detections = [], []
        for source, boxes, labels in zip_longest(sources, proposals, known_labels):
            scores, refined_boxes = self._score_proposals(source, boxes[geometry.has_area(boxes)])
            logits.append(scores.amax(0).logit(1e-12).float())
            parts = [
                self._select_detections(scores, refined_boxes, [label]) for label in labels or []
            ]
            detections.append(
                Detections.concatenate(parts)
                if parts
                else self._select_detections(scores, refined_boxes)
            )
        return Prediction(torch.stack(logits), None, self.rule, True, detections=detections)

    def _score_proposals(self, source: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (n, classes) scores and (n, classes, 4) regressed boxes."""
        layer, scorer, regression = (self.settings[n] for n in ("layer", "scorer", "regression"))
        last_layer: Layer = "fc7" if scorer == "softmax" or regression == "learned" else layer
        features, fc7 = self.extract_all_roi_features(source, boxes, layer, last_layer)
        if scorer == "svm":
            scores = self.svm(features).cpu().double().sigmoid()
        else:
            scores = self.head.classifier(fc7).cpu().double().softmax(1)[:, :-1]
        refined_boxes = boxes[:, None]
        if regression != "none":
            deltas = (
                self.ridge(features) if regression == "ridge" else self.head.predict_deltas(fc7)
            )
            refined_boxes = geometry.apply_deltas(refined_boxes, deltas.unflatten(1, (-1, 4)))
        return scores, refined_boxes.cpu().expand(*scores.shape, 4)

    def _select_detections(
        self, scores: Tensor, boxes: Tensor, allowed_labels: Sequence[int] = ()
    ) -> Detections:
        from heatbox.ops.nms import apply_nms

        max_count, classes = self.settings["detections"], scores.shape[1]
        is_valid = geometry.has_area(boxes)
        if allowed_labels:
            is_valid = is_valid & torch.isin(torch.arange(classes), torch.tensor(allowed_labels))
        count = min(_CANDIDATES_PER_DETECTION * max_count, int(is_valid.sum()))
        scores, indices = scores.masked_fill(~is_valid, -1).flatten().topk(count)
        boxes, labels = boxes[indices // classes, indices % classes], indices % classes
        keep = apply_nms(boxes.numpy(), labels.numpy(), float(self.settings["nms_iou"]), max_count)
        output_boxes = boxes[keep].double()
        if self.settings["voting"]:
            overlaps = geometry.compute_iou(boxes[keep], boxes) > _VOTING_IOU
            votes = (overlaps & (labels[keep, None] == labels)) * (scores + 1e-12)
            output_boxes = (votes @ boxes.double() / votes.sum(1, keepdim=True)).clamp(0, 1)
        return Detections(output_boxes.numpy(), scores[keep].numpy(), labels[keep].numpy())
