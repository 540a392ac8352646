"""What LightningModules, DataModules and callbacks know of each other. None imports another."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from PIL import Image

from heatbox.io.cache import Keys
from heatbox.io.images import Preprocessing
from heatbox.records import Batch, Classes, Episode, Sample, Split

if TYPE_CHECKING:
    from heatbox.data.attributes import Attributes
    from heatbox.data.class_splits import ClassSplit
    from heatbox.data.loading.episode_samplers import EpisodeSpec
    from heatbox.proposals import SelectiveSearch
    from heatbox.shapes import ShapeKind


@dataclass(frozen=True)
class FeatureSpec:
    """One image's cacheable features. `key` covers all that determines them but the image."""

    key: object
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class InputSpec:
    """What a network needs in its batches.

    Attributes:
        proposal_generator: A detector's. With one, training batches have ground truth boxes.
        needs_pixels: Given `for_training`, whether batches have images beside cached features.
        get_feature_spec: Given `for_training`, the features, or None if the encoder is trainable.
        fill_misses: Completes the features of a batch on `device`, and caches the new ones.
    """

    preprocessing: Preprocessing = Preprocessing(224)  # noqa: RUF009  it is frozen
    proposal_generator: SelectiveSearch | None = None
    needs_pixels: Callable[[bool], bool] = lambda _: True
    get_feature_spec: Callable[[bool], FeatureSpec | None] = lambda _: None
    fill_misses: Callable[[Batch], Batch] = lambda batch: batch
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


@runtime_checkable
class ImageData(Protocol):
    """Labeled images. `samples` and `digests` have the splits that have been set up."""

    batch_size: int
    samples: dict[Split, Sequence[Sample]]
    digests: dict[Split, Keys]
    input_spec: InputSpec
    encoding_seconds: float  # spent in `input_spec.fill_misses`

    @property
    def classes(self) -> Classes: ...
    @property
    def annotated_train_samples(self) -> Sequence[Sample]: ...
    def setup(self, stage: str) -> None: ...
    def has_spatial_transform(self) -> bool: ...
    def is_generated_split(self, split: Split) -> bool: ...
    def compute_fingerprint(self) -> int: ...
    def format_summary(self) -> str | None: ...
    def create_annotated_dataloader(self, split: Split) -> Iterable[Batch]: ...
    def load_image(self, split: Split, index: int, min_size: int) -> Image.Image: ...


@runtime_checkable
class ClassSplitData(ImageData, Protocol):
    """Images whose evaluation splits have classes that training lacks.

    `class_split` has indices into `source_classes`, which may be fewer than `classes`.
    """

    @property
    def class_split(self) -> ClassSplit: ...
    @property
    def source_classes(self) -> Classes: ...


@runtime_checkable
class EpisodeData(ClassSplitData, Protocol):
    """Few-shot data: each training batch is one episode of `train_spec`."""

    train_spec: EpisodeSpec
    evaluation_specs: list[EpisodeSpec]

    def get_train_classes(self) -> Classes: ...
    def sample_episodes(self, split: Split) -> Mapping[str, Sequence[Episode]]: ...
    def iterate_uncached_batches(self) -> Iterator[Batch]: ...


@runtime_checkable
class AttributeData(ClassSplitData, Protocol):
    """Zero-shot data."""

    @property
    def attribute_table(self) -> Attributes: ...


@runtime_checkable
class QuestionData(ImageData, Protocol):
    """Visual question answering data."""

    @property
    def vocabulary(self) -> list[str]: ...


@runtime_checkable
class ShapeData(Protocol):
    """Coefficients of random shapes of `shape_kind`, for a mask generator."""

    shape_kind: ShapeKind
