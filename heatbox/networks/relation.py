"""Relation Networks (Sung et al. 2018): images are classified by comparison with classes."""

from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from heatbox.errors import HeatboxError
from heatbox.io.images import Preprocessing
from heatbox.networks.backbone import Backbone, create_timm_model
from heatbox.networks.base import Network, validate_minimum
from heatbox.networks.layers.relation_module import (
    Metric,
    RelationModule,
    apply_relu_pooling,
    compute_cosine_logits,
    compute_euclidean_logits,
)
from heatbox.records import Classes, Prediction
from heatbox.transforms.dihedral import DIHEDRAL_TRANSFORMS, apply_dihedral_transform
from heatbox.transforms.glyph_normalization import GlyphPreprocessing
from heatbox.utils.device import MEMORY_FORMAT

CONV4 = "conv4"
InputMode = Literal["colour", "grey", "ink"]
Objective = Literal["cross_entropy", "squared_error"]

_MIN_CONV4_SIZE = 10


class Conv4(nn.Module):
    """The paper's embedding: two unpadded blocks that pool, and two padded ones that do not."""

    def __init__(self, widths: tuple[int, ...], image_size: int, grayscale: bool) -> None:
        super().__init__()
        validate_minimum(_MIN_CONV4_SIZE, image_size=image_size)
        self.grayscale, self.channels, self.side = (
            grayscale,
            widths[-1],
            ((image_size - 2) // 2 - 2) // 2,
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=n // 2, bias=False), nn.BatchNorm2d(b))
            for n, (a, b) in enumerate(zip((1 if grayscale else 3, *widths), widths, strict=False))
        )
        self.to(memory_format=MEMORY_FORMAT)

    def forward(self, images: Tensor) -> Tensor:
        pixels = 1 - images.permute(0, 2, 3, 1).float().contiguous() / 255
        maps = (pixels.mean(3, keepdim=True) if self.grayscale else pixels).permute(0, 3, 1, 2)
        for index, block in enumerate(self.blocks):
            maps = apply_relu_pooling(block(maps)) if index < 2 else block(maps).relu_()
        return maps


class RelationNetwork(Network):
    """An embedding and a comparison. `classes` are those it was trained on, until `set_prototypes`.

    `lightning_modules.Relation` describes the arguments.
    """

    locates = has_threshold = False
    prototypes: Tensor | None

    def __init__(
        self,
        classes: Classes,
        backbone: str = CONV4,
        *,
        pretrained: bool | str = True,
        frozen: bool = False,
        image_size: int = 28,
        look: InputMode = "colour",
        widths: tuple[int, int, int, int] = (64, 64, 64, 64),
        pool: bool = False,
        poses: int = 1,
        metric: Metric = "relation",
        relation_width: int = 64,
        hidden: int = 8,
        objective: Objective = "cross_entropy",
    ) -> None:
        super().__init__(classes)
        if type(self) is RelationNetwork:  # a subclass has its own parameters
            self.keep_settings(locals())
        self._is_conv4 = backbone == CONV4
        self._pools, self._transform_count, self.metric = pool, poses, metric
        if not 1 <= poses <= len(DIHEDRAL_TRANSFORMS):
            raise HeatboxError(f"poses must be in [1, {len(DIHEDRAL_TRANSFORMS)}], got {poses}")
        validate_minimum(1, widths=min(widths), image_size=image_size)
        validate_minimum(1, relation_width=relation_width, hidden=hidden)
        if self._is_conv4:
            if frozen or pool or isinstance(pretrained, str):
                raise HeatboxError(f"frozen, pool and weights require a timm backbone, got {CONV4}")
            self.blocks = Conv4(widths, image_size, grayscale=look != "colour")
            self.preprocessing = Preprocessing(image_size, "lanczos")
        else:
            model = create_timm_model(backbone, image_size, pretrained)
            if pool:
                model.reset_classifier(0)  # type: ignore[operator]
            self.backbone = Backbone(model, image_size, frozen, keep_head=pool)
            self.preprocessing = self.backbone.preprocessing
        if look == "ink":
            self.preprocessing = GlyphPreprocessing(image_size)
        if metric == "relation":
            embedding = self._embedding
            self.relation = RelationModule(
                embedding.channels, embedding.side, relation_width, hidden
            )
        self.register_buffer("prototypes", None, persistent=False)

    @property
    def _embedding(self) -> Conv4 | Backbone:
        return self.blocks if self._is_conv4 else self.backbone

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        """Return feature maps; outside training, concatenated over `poses` dihedral transforms."""
        views = [
            apply_dihedral_transform(images, index)
            for index in range(1 if for_training else self._transform_count)
        ]
        maps = [rms_normalize(m) if self._pools else m for m in map(self._embedding, views)]
        return torch.cat(maps, 1) if len(maps) > 1 else maps[0]

    def encoder_key(self, for_training: bool) -> object | None:
        if not isinstance(self._embedding, Backbone):
            return None
        poses = 1 if for_training else self._transform_count
        return self.backbone.key("relation", self.settings["backbone"], self._pools, poses)

    def compare(self, classes: Tensor, queries: Tensor) -> Tensor:
        """Return (queries, classes) logits from their feature maps, averaged over transforms."""
        by_transform = (maps.split(self._embedding.channels, 1) for maps in (classes, queries))
        return torch.stack(list(map(self._compare, *by_transform, strict=True))).mean(0)

    def _compare(self, classes: Tensor, queries: Tensor) -> Tensor:
        if self.metric == "relation":
            return cast(Tensor, self.relation(classes, queries).float())
        with torch.autocast(queries.device.type, enabled=False):
            distance = (
                compute_cosine_logits if self.metric == "cosine" else compute_euclidean_logits
            )
            return distance(classes.float(), queries.float())

    def set_prototypes(self, classes: Classes, maps: Tensor) -> None:
        """Classify into `classes`, each represented by its feature map in `maps`."""
        self.classes, self.prototypes = classes, maps

    def decode(self, features: Tensor) -> Prediction:
        if self.prototypes is None:
            raise HeatboxError("a few-shot model needs --support, with examples of each class")
        return self.build_prediction(self.compare(self.prototypes, features))

    def build_prediction(self, logits: Tensor) -> Prediction:
        multilabel = self.settings["objective"] == "squared_error"  # one sigmoid per class
        return Prediction(logits, None, self.rule, multilabel)


def rms_normalize(vectors: Tensor) -> Tensor:
    """Scale pooled features to a mean square of 1, which is independent of the backbone."""
    return cast(Tensor, normalize(vectors.float()) * vectors.shape[1] ** 0.5)
