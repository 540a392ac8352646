"""R-CNN's SVMs and box regression, on the fine-tuned network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from heatbox.checkpoint import serialization as checkpoints
from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.networks import RCNNNetwork, SerializableModule
from heatbox.networks.layers.roi_head import Layer
from heatbox.networks.rcnn import DEFAULT_SCORE_RULE, Regression, Scorer
from heatbox.ops import boxes, proposal_sampling
from heatbox.optim.ridge import BoxRidge
from heatbox.optim.svm import Examples
from heatbox.records import Batch, Classes
from heatbox.utils.distributed import all_gather_objects
from lightning_modules.detector import DETECTOR_OPTIONS, Detector
from lightning_modules.svm_trainer import SVMTrainer

# Proposals per image in the first epoch: above `RIDGE_IOU`, and the others.
_MAX_RIDGE_PROPOSALS, _MAX_RANDOM_PROPOSALS = 32, 8
_KEYS_PER_IMAGE = 2**32
# The options that determine the features, and so must match those of the fine-tuned network.
_FEATURE_OPTIONS = ("backbone", "output_stride", "cut", "regions", "head_channels", "grid", "width")


class RCNN(Detector):
    """The first epoch fits the box regression and initial SVMs. Later ones mine hard negatives.

    Args:
        finetune: Run the `finetune` stage first. If false, `layer` must be "backbone".
        finetuned: An earlier run whose fine-tuned network replaces that stage.
        layer: The input of the SVMs and the ridge regression.
        scorer: The SVMs, or the fine-tuned softmax. `test` accepts either for one run.
        regression: "ridge": the paper's, per class. "learned": the fine-tuned head's. `test`
            accepts any value for one run.
        ridge_penalty: The paper's lambda, for features scaled to a mean norm of 20.
        cost: The SVMs' C, for features scaled to a mean norm of 20.
        positive_weight: The cost of a positive example, relative to a negative one.
    """

    network: RCNNNetwork
    stage_names = ("finetune",)

    def __init__(
        self,
        finetune: bool = True,
        finetuned: str | None = None,
        layer: Layer = "fc7",
        scorer: Scorer = "softmax",
        regression: Regression = "learned",
        ridge_penalty: float = 1000.0,
        cost: float = 0.001,
        positive_weight: float = 2.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            optimizer="sgd", lr=0.0, backbone_lr=0.0, weight_decay=0.0, warmup=0.0, **kwargs
        )
        self.save_hyperparameters(logger=False)
        needs_head = (layer, scorer) != ("backbone", "svm") or regression == "learned"
        if not finetune and (finetuned or needs_head):
            raise HeatboxError(
                "without fine-tuning, set --model.layer backbone --model.scorer svm "
                "--model.regression ridge, and no model.finetuned; "
                f"got {layer=}, {scorer=}, {regression=}, {finetuned=}"
            )
        if not ridge_penalty > 0:
            raise HeatboxError(f"ridge_penalty must be greater than 0, got {ridge_penalty}")
        self._svm_trainer = SVMTrainer(cost, positive_weight)
        self._ridge: BoxRidge | None = None
        self._stage_outputs: dict[str, RCNNNetwork] = {}  # in a dict, they are not submodules
        self.dummy_parameter = nn.Parameter(torch.zeros(()))  # the optimizer and DDP need one

    def check(self, data: ImageData) -> None:
        super().check(data)
        if (path := self.hparams["finetuned"]) and not (self._stage_outputs or self.has_network):
            finetuned = checkpoints.load_module(Path(path), RCNNNetwork, "a fine-tuned R-CNN")
            finetuned.classes.validate_match(data.classes, path)
            self.receive("finetune", finetuned)

    def missing_stages(self) -> dict[str, dict[str, Any]]:
        if self._stage_outputs or not self.hparams["finetune"]:
            return {}
        return {"finetune": {f"model.{name}": self.hparams[name] for name in DETECTOR_OPTIONS}}

    def receive(self, stage: str, network: SerializableModule) -> None:
        if not (isinstance(network, RCNNNetwork) and network.head.is_tuned):
            raise HeatboxError("finetuned must be an R-CNN whose head has been fine-tuned")
        for name in _FEATURE_OPTIONS:
            if (stored := network.settings[name]) != (value := self.hparams[name]):
                raise HeatboxError(f"the network was fine-tuned with {name} {stored}, got {value}")
        self._stage_outputs["finetune"] = network

    def build_network(self, classes: Classes, pretrained: bool) -> RCNNNetwork:
        if pretrained and self.missing_stages():
            raise HeatboxError("R-CNN is not fine-tuned: set finetuned, or use `heatbox fit`")
        network = super().build_network(classes, pretrained and not self._stage_outputs)
        if self._stage_outputs:
            network.load_finetuned_weights(self._stage_outputs["finetune"])
        network.freeze()
        return network

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._svm_trainer.save_state(checkpoint, self.trainer)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        for name in ("layer", *_FEATURE_OPTIONS):
            if (stored := checkpoints.get_stored_setting(checkpoint, name)) != self.hparams[name]:
                raise HeatboxError(
                    f"the checkpoint was trained with {name} {stored}, got {self.hparams[name]}"
                )
        super().on_load_checkpoint(checkpoint)
        self._svm_trainer.load_state(checkpoint)
        if checkpoints.get_stored_setting(checkpoint, "scorer") != self.hparams["scorer"]:
            self.network.rule = DEFAULT_SCORE_RULE  # the stored one is for the other scorer
            self.is_threshold_selected = False
        if self.hparams["finetune"] and not self.network.head.is_tuned:
            raise HeatboxError("finetune is true, but the checkpoint was not fine-tuned")

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        if not self.current_epoch:
            self._ridge = BoxRidge(len(self.network.classes), self.hparams["ridge_penalty"])

    def loss(self, batch: Batch) -> Tensor:
        assert batch.proposals is not None
        assert batch.objects is not None
        self.network.eval()
        with torch.no_grad():
            features = self.get_features(batch)
            rows = zip(batch.indices, features, batch.proposals, batch.objects, strict=True)
            examples, ridge_rows = zip(*(self._extract_examples(*row) for row in rows), strict=True)
        if self._ridge:
            for ridge_row in all_gather_objects([*ridge_rows]):
                self._ridge.add(*ridge_row)
        hinge_loss = self._svm_trainer.update(self.network.svm, Examples.concatenate(examples))
        return hinge_loss + 0 * self.dummy_parameter

    def _extract_examples(
        self, sample_index: int, source: Tensor, proposals: Tensor, padded_objects: Tensor
    ) -> tuple[Examples, list[Tensor]]:
        """Return one image's SVM examples, and its ridge features, deltas and labels."""
        regions = proposal_sampling.match_proposals(proposals, padded_objects)
        objects = padded_objects[boxes.has_area(padded_objects[:, :4])]
        indices = torch.arange(len(regions.boxes), device=self.device)
        if self._ridge:
            order = torch.randperm(len(indices), device=self.device)
            is_close = regions.ious[order] > proposal_sampling.RIDGE_IOU
            close, distant = order[is_close], order[~is_close]
            indices = torch.cat([close[:_MAX_RIDGE_PROPOSALS], distant[:_MAX_RANDOM_PROPOSALS]])
            regions = regions.select(indices)
        rois, layer = torch.cat([objects[:, :4], regions.boxes]), self.hparams["layer"]
        (features,) = self.network.extract_all_roi_features(source, rois, layer)
        class_count = len(self.network.classes)
        signs = proposal_sampling.assign_svm_labels(regions.boxes, objects, class_count)
        roi_indices = torch.cat([torch.arange(len(objects)).to(indices), len(objects) + indices])
        is_close = regions.ious > proposal_sampling.RIDGE_IOU
        deltas = boxes.encode_deltas(regions.boxes, regions.ground_truths)
        ridge_row = [t[is_close].cpu() for t in (features[len(objects) :], deltas, regions.labels)]
        return Examples(features, signs, sample_index * _KEYS_PER_IMAGE + roi_indices), ridge_row

    def _fit_linear_models(self) -> None:
        self._svm_trainer.fit(self.network.svm)
        if self._ridge:
            self.network.ridge.set_weights(*self._ridge.fit(self.network.ridge.weight.shape[1]))

    def on_validation_start(self) -> None:
        self._fit_linear_models()

    def on_train_epoch_end(self) -> None:
        self._fit_linear_models()
        self._ridge = None
