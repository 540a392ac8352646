"""Localization on a frozen ViT's patches."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from heatbox.checkpoint import serialization as checkpoints
from heatbox.checkpoint.factory import load_cam_classifier
from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.losses import patch
from heatbox.losses.classification import label_loss
from heatbox.networks import AffinityNetwork, RefinedClassifier, SerializableModule
from heatbox.networks.layers.lda import LinearDiscriminant
from heatbox.networks.vit_backbone import Tokens
from heatbox.optim.factory import OptimizerName
from heatbox.records import Batch, Classes
from lightning_modules.method import Method


class Affinity(Method):
    """Small heads classify a frozen ViT's patches, and patch affinities refine their maps.

    Args:
        backbone: A timm ViT with a class token, best a self-supervised one with registers.
        pretrained: Use the backbone's published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        image_size: The side length that images are resized to. It is rounded up to an integer
            number of patches, at least 8.
        gap: Map components that are closer than this fraction of the image side are merged. Use 0
            for many small objects.
        classifier: A CAM run, its checkpoint, or the name of a timm ImageNet classifier. Its maps
            are refined, and nothing is trained.
        head_channels: The width of the patch head's hidden layer.
        label_weight: Multi-label data only: the weight of the image-level cross-entropy.
        foreground_weight: The weight of the patch loss against the pseudo-masks.
        patch_weight: The weight of the partial-label loss on foreground patches.
        presence_weight: The weight of the class presence loss on each class's top patches. For
            single-label data it is scaled by the diffuseness of the saliency.
        self_training: Multi-label data only: the fraction of the pseudo-masks that, after a third
            of the steps, comes from the head's own maps instead of the saliency.
        threshold: The fraction of a map's range that binarizes it. The default needs no bounding
            boxes; "validation" selects the one that scores best on the validation boxes.
        optimizer: SGD has Nesterov momentum 0.9.
        lr: The heads' peak learning rate.
        weight_decay: Applied to weights, not to biases.
    """

    network: AffinityNetwork | RefinedClassifier

    def __init__(
        self,
        backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m",
        pretrained: bool = True,
        weights: str | None = None,
        image_size: int = 392,
        gap: float = 0.04,
        classifier: str | None = None,
        head_channels: int = 128,
        label_weight: float = 1.0,
        foreground_weight: float = 1.0,
        patch_weight: float = 1.0,
        presence_weight: float = 1.5,
        self_training: float = 0.5,
        threshold: float | Literal["validation", "paper"] = 0.45,
        optimizer: OptimizerName = "adamw",
        lr: float = 0.003,
        weight_decay: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(threshold, optimizer=optimizer, lr=lr, weight_decay=weight_decay, **kwargs)
        self.save_hyperparameters(logger=False)
        self.validate_loss_weights()
        for name in ("self_training", "gap"):
            if not 0 <= self.hparams[name] <= 1:
                raise HeatboxError(f"{name} must be in [0, 1], got {self.hparams[name]}")
        for name in ("image_size", "head_channels"):
            if self.hparams[name] < 1:
                raise HeatboxError(f"{name} must be at least 1, got {self.hparams[name]}")
        self._components: dict[str, Any] = {}  # in a dict, the classifier is not a submodule

    @property
    def trains(self) -> bool:
        return not self.hparams["classifier"]

    def check(self, data: ImageData) -> None:
        super().check(data)
        if not (self.trains or self._components):
            name = self.hparams["classifier"]
            self.receive("classifier", load_cam_classifier(name, data.classes))

    def receive(self, stage: str, network: SerializableModule) -> None:
        self._components[stage] = network

    def build_network(
        self, classes: Classes, pretrained: bool
    ) -> AffinityNetwork | RefinedClassifier:
        network_class = AffinityNetwork if self.trains else RefinedClassifier
        settings = self.get_network_settings(network_class, pretrained) | self._components
        return network_class(classes, **settings)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if not self.trains:
            config = checkpoints.get_stored_setting(checkpoint, "classifier")
            self._components["classifier"] = config
        super().on_load_checkpoint(checkpoint)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(self.network, AffinityNetwork)
        tokens, targets = Tokens.unpack(self.get_features(batch)), batch.targets
        multilabel = self.network.classes.multilabel
        foreground, classes = self.network.compute_patch_logits(tokens.patches)
        is_warmed_up = self.global_step > self.trainer.estimated_stepping_batches / 3
        map_weight = self.hparams["self_training"] * (multilabel and is_warmed_up)
        masks = patch.compute_pseudo_masks(
            tokens.saliency, foreground, classes, targets, map_weight
        )
        terms = {
            "foreground": patch.foreground_loss(foreground, masks),
            "patch": patch.partial_label_loss(classes, masks, targets),
            "presence": patch.presence_loss(foreground, classes, targets),
        }
        if not isinstance(head := self.network.image_head, LinearDiscriminant):
            return terms | {"label": label_loss(self.network.logits(tokens), targets, multilabel)}
        gathered: Any = self.all_gather([tokens.summary, targets.float()])
        head.observe(*(tensor.flatten(0, -2) for tensor in gathered))
        # On single-label data the presence loss would suppress parts common to similar classes,
        # so it is scaled by how diffuse the saliency is.
        scale = patch.compute_saliency_diffuseness(tokens.saliency) * (targets.shape[1] > 1)
        return terms | {"presence": scale * terms["presence"]}
