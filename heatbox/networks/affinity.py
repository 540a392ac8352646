"""Class scores on a frozen ViT's patches, propagated along the patches' affinities."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from heatbox.networks.base import Network, resize_images, select_map_batch_size
from heatbox.networks.cam import CamNetwork
from heatbox.networks.layers.lda import LinearDiscriminant
from heatbox.networks.vit_backbone import Tokens, ViTBackbone
from heatbox.ops.postprocessing import InstancePostprocessor
from heatbox.ops.refinement import Refiner, apply_closing
from heatbox.records import Classes, Prediction

# From (B,) image indices, (B, K) class indices and those images' refiner, to (B, patches, K)
# probabilities.
PatchScorer = Callable[[Tensor, Tensor, Refiner], Tensor]

_MARGIN_TOLERANCE = 4.0  # in logits: how far a patch may be below its class's best margin


class PatchNetwork(Network, ABC):
    """Refines a subclass's patch scores. `lightning_modules.Affinity` describes the arguments."""

    needs_pixels = True
    trains_on_pixels = False
    postprocessor_class = InstancePostprocessor

    def __init__(
        self, classes: Classes, backbone: str, pretrained: bool | str, image_size: int
    ) -> None:
        super().__init__(classes)
        self.backbone = ViTBackbone(backbone, image_size, pretrained)
        self.preprocessing = self.backbone.preprocessing

    @abstractmethod
    def score_patches(self, tokens: Tokens, images: Tensor) -> tuple[Tensor, PatchScorer]:
        """Return the (B, classes) logits, and a function that scores the patches."""

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        return self.backbone(images)

    def encoder_key(self, for_training: bool) -> object | None:
        return self.backbone.key(self.settings["backbone"], Tokens._fields)

    def predict(self, features: Tensor, images: Tensor | None) -> Prediction:
        assert images is not None
        tokens = Tokens.unpack(features)
        logits, scorer = self.score_patches(tokens, images)

        @torch.no_grad()
        @torch.autocast(features.device.type, enabled=False)  # type: ignore[untyped-decorator]
        def compute_maps(image_indices: Tensor, class_indices: Tensor) -> Tensor:
            groups = list(_group_by_image(image_indices, select_map_batch_size(features.device)))
            maps = []
            for pair_indices in groups:
                indices = image_indices[pair_indices[:, 0]]
                refiner = Refiner(tokens.patches[indices], images[indices])
                scores = refiner.propagate(scorer(indices, class_indices[pair_indices], refiner))
                upsampled = refiner.upsample_bilateral(scores).flatten(0, 1)
                maps.append(apply_closing(upsampled, self.settings["gap"]))
            return torch.cat(maps)[torch.cat([group.flatten() for group in groups]).argsort()]

        return Prediction(logits.float(), compute_maps, self.rule, self.classes.multilabel)


def _group_by_image(image_indices: Tensor, max_image_count: int) -> Iterator[Tensor]:
    """Yield (B, K) indices into `image_indices`: a row for each image that occurs K times."""
    rows_by_length = defaultdict(list)
    for image_index in image_indices.unique():
        row = (image_indices == image_index).nonzero()[:, 0]
        rows_by_length[len(row)].append(row)
    for rows in rows_by_length.values():
        yield from torch.stack(rows).split(max_image_count)


class AffinityNetwork(PatchNetwork):
    """One head classifies the image. Another predicts each patch's objectness and class."""

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        *,
        pretrained: bool | str = True,
        image_size: int = 392,
        gap: float = 0.04,
        head_channels: int = 128,
    ) -> None:
        super().__init__(classes, backbone, pretrained, image_size)
        self.keep_settings(locals())
        channels = self.backbone.channels
        self.image_head: nn.Module = LinearDiscriminant(channels, len(classes))
        if classes.multilabel:
            self.image_head = nn.Linear(2 * channels, len(classes))
            nn.init.zeros_(self.image_head.weight)
        self.patch_head = nn.Sequential(
            nn.Linear(channels, head_channels),
            nn.GELU(),
            nn.Linear(head_channels, 1 + len(classes)),
        )

    def logits(self, tokens: Tokens) -> Tensor:
        features = tokens.summary
        if self.classes.multilabel:
            weights = tokens.saliency / (tokens.saliency.sum(1, keepdim=True) + 1e-6)
            features = torch.cat([features, (weights.mT @ tokens.patches)[:, 0]], 1)
        return cast(Tensor, self.image_head(features))

    def compute_patch_logits(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return (..., patches, 1) objectness logits and (..., patches, classes) class logits."""
        logits = self.patch_head(patches).float()
        return logits[..., :1], logits[..., 1:]

    def score_patches(self, tokens: Tokens, images: Tensor) -> tuple[Tensor, PatchScorer]:
        def score(image_indices: Tensor, class_indices: Tensor, refiner: Refiner) -> Tensor:
            foreground, class_logits = self.compute_patch_logits(refiner.patches)
            foreground = foreground.sigmoid()
            labels = class_indices.to(foreground.device)[:, None].expand(
                -1, foreground.shape[1], -1
            )
            if self.classes.multilabel:
                return foreground * class_logits.softmax(2).gather(2, labels)
            # Similar classes of single-label data compete for the same object. So a class loses
            # only the patches where its margin is far below that on its own best patches.
            class_logits = refiner.propagate(class_logits, 2)
            margins = class_logits.gather(2, labels) - class_logits.amax(2, keepdim=True)
            is_background = foreground < foreground.amax(1, keepdim=True) / 2
            best_margins = margins.masked_fill(is_background, -torch.inf).amax(1, keepdim=True)
            return foreground * (1.5 * (margins - best_margins + _MARGIN_TOLERANCE)).sigmoid()

        return self.logits(tokens), score


class RefinedClassifier(PatchNetwork):
    """Any classifier's scores, with its maps refined. Nothing is trained.

    Args:
        classifier: A trained network, or the config of one whose weights are loaded later.
    """

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        classifier: CamNetwork | dict[str, Any],
        *,
        pretrained: bool | str = True,
        image_size: int = 392,
        gap: float = 0.04,
    ) -> None:
        super().__init__(classes, backbone, pretrained, image_size)
        self.keep_settings(locals())
        self.classifier = self.freeze_classifier(classifier)

    def score_patches(self, tokens: Tokens, images: Tensor) -> tuple[Tensor, PatchScorer]:
        size = self.classifier.module.preprocessing.size
        coarse = self.classifier.module.predict_pixels(resize_images(images, size, "bicubic"))

        def score(image_indices: Tensor, class_indices: Tensor, refiner: Refiner) -> Tensor:
            repeated = image_indices.repeat_interleave(class_indices.shape[1])
            maps = coarse.get_maps(repeated, class_indices.flatten())
            maps = maps.unflatten(0, class_indices.shape)
            # Squaring moves the best threshold to that of the trained heads.
            return refiner.expand_to_objects(maps, tokens.saliency[image_indices]) ** 2

        return coarse.logits, score
