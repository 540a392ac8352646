"""The base of modules whose network is built for the classes of the data or a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from heatbox.checkpoint import serialization as checkpoints
from heatbox.errors import HeatboxError
from heatbox.interfaces import EpisodeData, ImageData
from heatbox.metrics.evaluator import Evaluator, validate_finite
from heatbox.metrics.localization import (
    LocalizationEvaluator,
    PredictionOutput,
    build_class_predictions,
)
from heatbox.networks import Network
from heatbox.records import Batch, Classes, Prediction
from lightning_modules.inputs import FeatureEncoder
from lightning_modules.learner import Learner


class Classifier(Learner, ABC):
    """Builds `network` in `setup` or `restore_checkpoint`, and scores the result of `predict`."""

    network: Network

    @abstractmethod
    def build_network(self, classes: Classes, pretrained: bool) -> Network:
        """Return a new network. If `pretrained` is False, a checkpoint supplies the weights."""

    @property
    def data(self) -> ImageData:
        data: ImageData = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    @property
    def has_network(self) -> bool:
        return self.network is not None

    def get_network_classes(self) -> Classes:
        return self.data.classes

    def get_network_settings(self, network: type[Network], pretrained: bool) -> dict[str, Any]:
        """Return this module's options that the constructor of `network` also takes."""
        settings = {n: self.hparams[n] for n in network.get_setting_names() if n in self.hparams}
        weight_source = self.hparams["weights"] or self.hparams["pretrained"]
        return settings | {"pretrained": pretrained and weight_source}

    def get_features(self, batch: Batch) -> Tensor:
        """Return the cached features of `batch`, or else encode its images."""
        if batch.features is not None:
            return batch.features
        assert batch.images is not None
        return self.network.encode(batch.images, for_training=self.trainer.training)

    def forward(self, images: Tensor) -> Prediction:
        prediction: Prediction = self.network(images)
        return prediction

    def predict(self, batch: Batch) -> Prediction:
        return self.network.predict_batch(replace(batch, features=self.get_features(batch)))

    def create_evaluator(self) -> Evaluator[Any]:
        return LocalizationEvaluator(self.network.classes, self.network.rule, self.device)

    def evaluate_batch(self, batch: Batch) -> Any:
        if len(batch):
            prediction = self.predict(batch)
        else:  # a rank without samples must still update its metrics
            classes = self.network.classes
            logits = torch.empty(0, len(classes))
            prediction = Prediction(logits, None, self.network.rule, classes.multilabel)
        validate_finite(prediction.logits)
        return PredictionOutput(prediction, build_class_predictions(prediction, batch))

    def check(self, data: ImageData) -> None:
        if not isinstance(data, ImageData):
            raise HeatboxError(f"data must be an ImageDataModule, got {type(data).__name__}")
        if self.has_network:
            self.network.classes.validate_match(data.classes)

    def setup(self, stage: str) -> None:
        self.check(self.data)
        self._ensure_network()
        if self.network.classes.multilabel:
            self._record_negatives()
        encoder = self.create_feature_encoder(self.trainer)
        self.data.input_spec = encoder.create_input_spec()
        is_dev_run = self.trainer.fast_dev_run  # type: ignore[attr-defined]
        if stage == "fit" and isinstance(self.data, EpisodeData) and not is_dev_run:
            self.to(encoder.device)
            for batch in self.data.iterate_uncached_batches():
                encoder.fill_misses(batch.to(encoder.device))
            self.trainer.strategy.barrier()

    def create_feature_encoder(self, trainer: Trainer) -> FeatureEncoder:
        device, context = trainer.strategy.root_device, trainer.precision_plugin.forward_context
        return FeatureEncoder(self.network, device, trainer.precision, context)

    def on_load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._ensure_network(checkpoints.get_stored_classes(checkpoint))
        super().on_load_checkpoint(checkpoint)

    def _ensure_network(self, stored_classes: Classes | None = None) -> None:
        """Build `network` once: for the data, or for `stored_classes` and without a download."""
        if not self.has_network:
            classes = self.get_network_classes() if stored_classes is None else stored_classes
            self.network = self.build_network(classes, pretrained=stored_classes is None)

    def _record_negatives(self) -> None:
        """Store in `network.classes`, and so in checkpoints, whether an image may have no class."""
        classes, name = self.network.classes, self.data.classes.negative_name
        samples = self.data.samples.get("train", ())
        has_negatives = (
            classes.has_negatives
            or name is not None
            or any(not sample.labels and not sample.ignored_labels for sample in samples)
        )
        self.network.classes = replace(classes, has_negatives=has_negatives, negative_name=name)
