"""Classifies an image together with the crop that the classifier's own map selects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from heatbox.maps import to_heatmap
from heatbox.networks.base import Network, resize_images
from heatbox.networks.cam import CamNetwork
from heatbox.networks.layers.linear import ClosedFormLinear
from heatbox.ops.boxes import expand_boxes
from heatbox.records import Classes, Prediction

_INPUT_SCALE = 2  # relative to the classifier's input size, so that crops stay sharp
_CROP_EXPANSION = 1.2


class CropClassifier(Network):
    """One SVM scores the whole image and another the crop. Their logits are averaged.

    Args:
        classifier: A trained network, or the config of one whose weights are loaded later.
    """

    def __init__(self, classes: Classes, classifier: CamNetwork | Mapping[str, Any]) -> None:
        super().__init__(classes)
        self.settings = {}
        self.classifier = self.freeze_classifier(classifier)
        network = self.classifier.module
        self._size, self.rule = network.preprocessing.size, network.rule
        self.preprocessing = replace(network.preprocessing, size=_INPUT_SCALE * self._size)
        self.whole = ClosedFormLinear(network.classifier.in_features, len(classes))
        self.crop = ClosedFormLinear(network.classifier.in_features, len(classes))

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        return images

    def localize(self, images: Tensor) -> tuple[Prediction, Tensor, Tensor]:
        """Return the prediction, pooled features, and the best class's (B, 4) normalized boxes."""
        network, resized = self.classifier.module, resize_images(images, self._size, "bicubic")
        prediction = network.predict(features := network.encode(resized), resized)
        labels = prediction.logits.argmax(1).tolist()
        maps = prediction.iterate_evidence(enumerate(labels))
        boxes = [to_heatmap(class_map).box(self.rule, (1, 1)) for class_map in maps]
        return prediction, network.pool_features(features), torch.tensor(boxes)

    def encode_crops(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Return (B, channels) pooled features of (B, 4) normalized `boxes`, one per image."""
        side, network, crops = images.shape[-1], self.classifier.module, []
        corners = (
            (expand_boxes(boxes, _CROP_EXPANSION).clamp(0, 1) * (side - 1)).round().long().tolist()
        )
        for image, (x0, y0, x1, y1) in zip(images, corners, strict=True):
            crops.append(
                resize_images(image[None, :, y0 : y1 + 1, x0 : x1 + 1], self._size, "bicubic")
            )
        return cast(Tensor, network.pool_features(network.encode(torch.cat(crops))))

    def decode(self, features: Tensor) -> Prediction:
        prediction, image_features, boxes = self.localize(features)
        logits = (self.whole(image_features) + self.crop(self.encode_crops(features, boxes))) / 2
        return replace(prediction, logits=logits, rule=self.rule)
