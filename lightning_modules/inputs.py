"""Tells a DataModule what a network needs, and computes the features that its cache lacks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from heatbox.errors import HeatboxError
from heatbox.interfaces import FeatureSpec, ImageData, InputSpec
from heatbox.io.images import Preprocessing
from heatbox.networks import Network
from heatbox.records import Batch, Split


@dataclass
class FeatureEncoder:
    """Runs a network's encoder without gradients.

    Attributes:
        precision: The Trainer's name for the precision that `precision_context` applies.
    """

    network: Network
    device: torch.device
    precision: str
    precision_context: Callable[[], AbstractContextManager[object]]

    def create_input_spec(self) -> InputSpec:
        if not isinstance(getattr(self.network, "preprocessing", None), Preprocessing):
            raise HeatboxError(
                f"{type(self.network).__name__} must set `preprocessing` to a Backbone's, or to a "
                "heatbox.io.images.Preprocessing"
            )
        return InputSpec(
            self.network.preprocessing,
            self.network.search,
            self._needs_pixels,
            self._get_spec,
            self.fill_misses,
            self.device,
        )

    def fill_misses(self, batch: Batch) -> Batch:
        """Encode and cache the images of `batch` whose features are missing."""
        if batch.pending_write is None or batch.images is None or batch.features is None:
            return batch
        images, for_training = batch.images, not batch.ground_truths
        if len(images) > len(batch.pending_write.batch_indices):
            images = images[batch.pending_write.batch_indices]
        features = batch.pending_write.fill(batch.features, self._encode(images, for_training))
        pixels = batch.images if self._needs_pixels(for_training) else None
        return replace(batch, images=pixels, features=features, pending_write=None)

    def iterate_batches(self, data: ImageData, split: Split) -> Iterator[Batch]:
        """Yield `split` with features and ground truth, outside Lightning's loops."""
        data.input_spec = self.create_input_spec()
        for batch in tqdm(
            data.create_annotated_dataloader(split), split, leave=False, disable=None
        ):
            if len(batch):
                batch = self.fill_misses(batch.to(self.device))
                if batch.features is None and batch.images is not None:
                    batch.features = self._encode(batch.images, for_training=False)
                yield batch

    def _needs_pixels(self, for_training: bool) -> bool:
        return self.network.needs_pixels and (self.network.trains_on_pixels or not for_training)

    def _get_spec(self, for_training: bool) -> FeatureSpec | None:
        if (encoder_key := self.network.encoder_key(for_training)) is None:
            return None
        size = self.network.preprocessing.size
        blank_image = torch.zeros(1, 3, size, size, dtype=torch.uint8, device=self.device)
        features = self._encode(blank_image, for_training)[0]
        key = (encoder_key, self.precision, self.device.type)
        return FeatureSpec(key, tuple(features.shape), features.dtype)

    def _encode(self, images: Tensor, for_training: bool) -> Tensor:
        with torch.no_grad(), self.precision_context():
            return self.network.encode(images, for_training)
