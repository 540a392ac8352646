"""The records that datasets, data loaders, networks and metrics exchange.

A box is `x0, y0, x1, y1` as floats on pixel edges: the top left pixel alone is (0, 0, 1, 1).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heatbox.errors import HeatboxError, format_suggestion
from heatbox.utils.escaping import escape_for_xml, escape_surrogates
from heatbox.utils.text import normalize_name

if TYPE_CHECKING:  # `heatbox score` uses these records without torch
    import torch
    from torch import Tensor

    from heatbox.io.cache import PendingCacheWrite
    from heatbox.maps import BoxRule
    from heatbox.shapes import Shape

Box = tuple[float, float, float, float]
Split = Literal["train", "val", "test"]
# From (N,) image indices and (N,) class indices, both on the CPU, to (N, H, W) maps on the device.
type MapFunction = Callable[[Tensor, Tensor], Tensor]

IGNORE_LABEL = -1  # a target that losses and metrics exclude
IGNORED_PIXEL = 255
_MAX_MAPS_PER_CALL = 256  # bounds the device memory of a `MapFunction`


@dataclass(frozen=True)
class Classes:
    """The classes of a dataset or a network.

    Attributes:
        ids: The dataset's own keys, such as WordNet ids.
        names: The display names.
        multilabel: Whether each class is scored independently.
        has_negatives: Whether some training images have no class, so that a prediction may be
            empty. `lightning_modules.Classifier` sets it from the training split.
        negative_name: The label of those images in the data (`data.negatives`), if any.
    """

    ids: tuple[str, ...]
    names: tuple[str, ...]
    multilabel: bool = False
    has_negatives: bool = field(default=False, compare=False)
    negative_name: str | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    def by_name(self) -> dict[str, int]:
        """Map each class's case-folded name and id, also as exports escape them, to its label."""
        return {
            normalize_name(escape(name)): label
            for escape in (escape_for_xml, escape_surrogates, str)
            for names in (self.names, self.ids)
            for label, name in enumerate(names)
        }

    def index(self, name: str) -> int:
        if (label := self.by_name().get(normalize_name(name))) is None:
            raise HeatboxError(
                f"the model has no class {name!r}.{format_suggestion(name, self.names)}"
            )
        return label

    def select(self, labels: Iterable[int]) -> Classes:
        indices = sorted(labels)
        return Classes(tuple(self.ids[i] for i in indices), tuple(self.names[i] for i in indices))

    def validate_class_count(self, method: str) -> None:
        if len(self) < 2 and not self.multilabel:
            raise HeatboxError(
                f"{method} needs at least 2 classes, got only "
                f"{self.names[0]!r}. Add another class, or use --config affinity/folder."
            )

    def validate_match(self, data_classes: Classes, source: str = "the checkpoint") -> None:
        """Raise `HeatboxError` unless `data_classes` are these classes, in this order."""
        if (self.ids, self.multilabel) == (data_classes.ids, data_classes.multilabel):
            return
        expected, actual = (
            f"{len(c)} {'multi' if c.multilabel else 'single'}-label" for c in (self, data_classes)
        )
        mismatches = [(a, b) for a, b in zip(self.ids, data_classes.ids, strict=False) if a != b]
        example = ", with {} where the data has {}".format(*mismatches[0]) if mismatches else ""
        raise HeatboxError(
            f"{source} does not fit the data: it has {expected} classes and the data "
            f"{actual}{example}"
        )


class Instance(NamedTuple):
    """One annotated object."""

    label: int
    box: Box
    difficult: bool = False
    crowd: bool = False  # a box around many objects

    @property
    def is_evaluated(self) -> bool:
        """If False, a detection of it is neither a true nor a false positive."""
        x0, y0, x1, y1 = self.box
        return x0 < x1 and y0 < y1 and not (self.difficult or self.crowd)


class Question(NamedTuple):
    text: str
    credits: dict[int, float]  # each answer's accuracy, in [0, 1]


class Sample(NamedTuple):
    """One image file and its annotations."""

    id: str
    path: str
    labels: tuple[int, ...]
    ignored_labels: tuple[int, ...] = ()  # classes whose only objects are difficult
    instances: tuple[Instance, ...] = ()
    size: tuple[int, int] | None = None  # the annotation's width and height, to validate the file
    mask: str | None = None  # a PNG of label + 1, with 0 for background and IGNORED_PIXEL
    ignore_exif: bool = False  # the benchmark ignores EXIF orientation
    question: Question | None = None  # which `labels` answers

    def boxes(self, label: int) -> list[Box]:
        return [instance.box for instance in self.instances if instance.label == label]


class GroundTruth(NamedTuple):
    """The annotations of one evaluated image."""

    sample_index: int  # in its split
    sample: Sample
    size: tuple[int, int]
    mask: NDArray[Any] | None  # on the protocol's grid


@dataclass
class Batch:
    """Images, a frozen encoder's features, or both. Training batches have no `ground_truths`.

    Only a detector gets `proposals`, and in training `objects`. Their boxes are normalized to
    [0, 1], and rows are padded with zero-area boxes.
    """

    targets: Tensor  # (B, classes) of 1, 0 or IGNORE_LABEL
    images: Tensor | None = None  # (B, 3, size, size) uint8
    features: Tensor | None = None
    ground_truths: list[GroundTruth] = field(default_factory=list)
    pending_write: PendingCacheWrite | None = None  # where the images' features belong in the cache
    indices: list[int] = field(default_factory=list)  # of the images in their split
    views: list[int] = field(default_factory=list)  # which augmented version each is
    questions: list[str] = field(default_factory=list)
    proposals: Tensor | None = None  # (B, n, 4), best first
    objects: Tensor | None = None  # (B, m, 5): a ground truth box, then its label
    known_labels: list[Sequence[int]] = field(default_factory=list)  # restrict a detector's classes

    def __len__(self) -> int:
        return len(self.targets)

    def _get_tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "dtype")}

    def to(self, device: torch.device | str) -> Batch:
        non_blocking = str(device).startswith("cuda")  # else each step synchronizes
        tensors = {
            n: t.to(device, non_blocking=non_blocking) for n, t in self._get_tensors().items()
        }
        return replace(self, **tensors)

    def pin_memory(self) -> Batch:
        return replace(self, **{name: t.pin_memory() for name, t in self._get_tensors().items()})


class Detections(NamedTuple):
    """One image's objects by descending score. A network returns normalized boxes."""

    boxes: NDArray[Any]
    scores: NDArray[Any]  # in [0, 1]
    labels: NDArray[Any]

    @classmethod
    def concatenate(cls, parts: Iterable[Detections]) -> Detections:
        merged = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return merged.select(np.argsort(-merged.scores, kind="stable"))

    def select(self, index: Any) -> Detections:
        return Detections(*(part[index] for part in self))

    def to_pixels(self, size: tuple[int, int]) -> Detections:
        return self._replace(boxes=self.boxes * (*size, *size))


@dataclass
class Prediction:
    """A network's output for a batch: the only input of metrics, visualization and export."""

    logits: Tensor  # (B, classes)
    # (B, classes, H, W), covering the whole image, on any scale; or a function, if they are costly.
    maps: Tensor | MapFunction | None
    rule: BoxRule
    multilabel: bool
    shapes: list[Shape] | None = None  # one per image for all classes, instead of maps
    views: Tensor | None = None  # (B, n, 3, size, size) uint8, shown beside each visualization
    detections: list[Detections] | None = None  # instead of maps
    _cached_evidence: dict[tuple[int, int], Tensor | Shape] = field(
        default_factory=dict, init=False, repr=False
    )

    def cpu(self) -> Prediction:
        return replace(self, **{n: t.cpu() for n, t in vars(self).items() if hasattr(t, "cpu")})

    def get_maps(self, image_indices: Tensor, class_indices: Tensor) -> Tensor:
        """A `MapFunction`, whether `maps` is a function or a tensor."""
        assert self.maps is not None
        if callable(self.maps):
            return self.maps(image_indices, class_indices)
        return self.maps[image_indices, class_indices]

    def iterate_evidence(self, pairs: Iterable[tuple[int, int]]) -> Iterator[Tensor | Shape]:
        """Yield a CPU map or a shape for each (image index, class index). See `maps.to_heatmap`.

        Maps are computed and transferred in chunks of `_MAX_MAPS_PER_CALL`.
        """
        if self.shapes is not None:
            yield from (self.shapes[image_index] for image_index, _ in pairs)
            return
        for chunk in batched(pairs, _MAX_MAPS_PER_CALL, strict=False):
            evidence = dict(self._cached_evidence)
            if missing := [pair for pair in chunk if pair not in evidence]:
                # `torch.tensor(missing)`, without importing torch
                indices = self.logits.new_empty(0, device="cpu").long().new_tensor(missing)
                maps = self.get_maps(*indices.unbind(1)).detach().cpu()
                # A view would retain the whole chunk.
                evidence |= zip(missing, (class_map.clone() for class_map in maps), strict=True)
            yield from (evidence[pair] for pair in chunk)

    def get_evidence(
        self, image_indices: Sequence[int], class_indices: Sequence[int]
    ) -> list[Tensor | Shape]:
        """Like `iterate_evidence`, and caches the maps for later calls of either."""
        pairs = list(zip(image_indices, class_indices, strict=True))
        evidence = list(self.iterate_evidence(pairs))
        self._cached_evidence.update(zip(pairs, evidence, strict=True))
        return evidence

    def evidence(self, image_index: int, class_index: int) -> Tensor | Shape:
        return next(self.iterate_evidence([(image_index, class_index)]))

    def compute_scores(self) -> Tensor:
        return self.logits.sigmoid() if self.multilabel else self.logits.softmax(1)

    def rank_classes(self) -> Tensor:
        """Return (B, classes) class indices by descending score. Ties keep the class order."""
        return self.logits.argsort(dim=1, descending=True, stable=True)


class Comparison(NamedTuple):
    """Query images scored against some classes. Images are indices into the split."""

    names: list[str]
    examples: list[int]  # an image of each class, unless classes are known by description
    queries: list[int]
    answers: list[int]
    scores: Tensor  # (queries, classes), in [0, 1]

    def predicted_label(self, query_index: int) -> int:
        return int(self.scores[query_index].argmax())


Indices = NDArray[np.int64]  # of images in their split


class Episode(NamedTuple):
    support: Indices  # (shots, ways)
    queries: Indices
    answers: Indices  # each query's column of `support`

    @property
    def indices(self) -> list[int]:
        return [*self.support.ravel().tolist(), *self.queries.tolist()]
