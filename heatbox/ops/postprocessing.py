"""Converts a `Prediction` to scored objects, for both inference and evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from heatbox.maps import (
    TIGHT_LOOSE_CANDIDATES,
    BoxRule,
    Heatmap,
    ShapeMap,
    Tightness,
    find_largest_box,
    to_heatmap,
)
from heatbox.records import Box, Classes, Detections, Prediction
from heatbox.shapes import Shape
from heatbox.utils.escaping import escape_surrogates

Size = tuple[int, int]  # width, height
KnownLabels = Sequence[int] | None  # an image's classes: empty for a negative, None if unknown

_SCORE_DIGITS = 6


@dataclass(frozen=True)
class ClassPrediction:
    """A class, from a method that only classifies."""

    label: str
    score: float

    def as_dict(self, size: Size) -> dict[str, Any]:
        return {"label": self.label, "score": round(self.score, _SCORE_DIGITS)}

    @property
    def caption(self) -> str:
        return f"{self.label} {self.score:.2f}"


@dataclass(frozen=True)
class BoxPrediction(ClassPrediction):
    """One object. `box` is in pixels of the original image, after EXIF orientation."""

    box: Box
    index: int  # of the class

    def as_dict(self, size: Size) -> dict[str, Any]:
        return super().as_dict(size) | {"box": [round(value, 2) for value in self.box]}


@dataclass(frozen=True)
class HeatmapPrediction(BoxPrediction):
    """An object whose bounding box comes from a map or a shape."""

    heatmap: Heatmap = field(repr=False)
    foreground: NDArray[np.bool_] = field(repr=False)  # on the heatmap's grid

    @property
    def shape(self) -> Shape | None:
        return self.heatmap.shape if isinstance(self.heatmap, ShapeMap) else None

    def as_dict(self, size: Size) -> dict[str, Any]:
        return super().as_dict(size) | ({"shape": self.shape.as_dict(size)} if self.shape else {})


@dataclass(frozen=True)
class Postprocessor:
    """Selects classes, and extracts one bounding box from the map of each.

    `Network.create_postprocessor` sets the first four fields. `Predictor` documents the others.
    """

    classes: Classes
    default_rule: BoxRule
    class_threshold: float
    locates: bool
    rule_override: BoxRule | None = None
    top: int | None = None
    min_score: float | None = None
    tight_loose: bool = False

    @property
    def rule(self) -> BoxRule:
        return self.rule_override or self.default_rule

    def __call__(
        self, prediction: Prediction, sizes: Sequence[Size], known_labels: Sequence[KnownLabels]
    ) -> Iterator[list[ClassPrediction]]:
        """Yield each image's objects by descending score, in pixels of its entry in `sizes`."""
        if prediction.detections:
            for image in zip(prediction.detections, sizes, known_labels, strict=True):
                yield self._filter_detections(*image)
            return
        prediction = prediction.cpu()
        scores, rankings = prediction.compute_scores(), prediction.rank_classes().tolist()
        selections = list(map(self._select_classes, scores, rankings, known_labels, strict=True))
        evidence = prediction.iterate_evidence(
            (index, label) for index, selection in enumerate(selections) for label, _ in selection
        )
        for image_scores, selection, size in zip(scores, selections, sizes, strict=True):
            objects: list[ClassPrediction] = []
            for label, tightness in selection:
                score = float(image_scores[label])
                if self.locates:
                    objects += self._extract_objects(next(evidence), label, score, tightness, size)
                else:
                    objects.append(ClassPrediction(self._get_class_name(label), score))
            objects = [item for item in objects if self._meets_min_score(item.score)]
            yield sorted(objects, key=lambda item: -item.score)

    def _get_class_name(self, label: int) -> str:
        return escape_surrogates(self.classes.names[label])

    def _meets_min_score(self, score: float) -> bool:
        """Compare `score` as it is written, so that a score copied from the output is kept."""
        return self.min_score is None or max(score, round(score, _SCORE_DIGITS)) >= self.min_score

    def _filter_detections(
        self, detections: Detections, size: Size, known_labels: KnownLabels
    ) -> list[ClassPrediction]:
        """A known class keeps its best box, unless `min_score` drops it."""
        if known_labels is not None and not known_labels:
            return []
        replaces_threshold = self.min_score is not None and self.rule_override is None
        keep_mask = detections.scores >= (0 if replaces_threshold else self.rule.threshold)
        if known_labels:
            keep_mask[np.unique(detections.labels, return_index=True)[1]] = True
        columns = (column.tolist() for column in detections.select(keep_mask).to_pixels(size))
        objects: list[ClassPrediction] = [
            BoxPrediction(self._get_class_name(label), score, tuple(box), label)
            for box, score, label in zip(*columns, strict=True)
            if self._meets_min_score(score)
        ]
        return objects[: self.top]

    def _select_classes(
        self, scores: Tensor, ranking: list[int], labels: KnownLabels
    ) -> list[tuple[int, Tightness]]:
        candidates: list[tuple[int, Tightness]]
        if self.tight_loose:
            candidates = [
                (ranking[rank], t) for rank, t in TIGHT_LOOSE_CANDIDATES if rank < len(ranking)
            ]
        else:
            if labels is None:
                labels = ranking[: self.top or self._count_classes(scores)]
            candidates = [(label, "plain") for label in labels]
        return [item for item in candidates if self._meets_min_score(float(scores[item[0]]))]

    def _count_classes(self, scores: Tensor) -> int:
        """Return how many of an image's best classes are candidates when `top` is None."""
        if not self.classes.multilabel:
            return 1
        if self.min_score is not None:
            return len(self.classes)
        present_count = int((scores > self.class_threshold).sum())
        return max(present_count, 0 if self.classes.has_negatives else 1)

    def _extract_objects(
        self, evidence: Tensor | Shape, label: int, score: float, tightness: Tightness, size: Size
    ) -> list[HeatmapPrediction]:
        heatmap = to_heatmap(evidence)
        box, mask = heatmap.box(self.rule, size, tightness), heatmap.mask(self.rule, tightness)
        return [HeatmapPrediction(self._get_class_name(label), score, box, label, heatmap, mask)]


class InstancePostprocessor(Postprocessor):
    """For maps of probabilities: each connected component is an object with its own score."""

    def _extract_objects(
        self, evidence: Tensor | Shape, label: int, score: float, tightness: Tightness, size: Size
    ) -> list[HeatmapPrediction]:
        if self.tight_loose or isinstance(evidence, Shape):
            return super()._extract_objects(evidence, label, score, tightness, size)
        name, heatmap = self._get_class_name(label), to_heatmap(evidence)
        masks = heatmap.split_instances(self.rule)
        # The map's maximum is its confidence in any object. Smaller instances score less.
        score *= float(evidence.max().clamp(0, 1))
        masses = [heatmap.scores[mask].sum() + 1 for mask in masks]
        scores = [score * min(1.0, float(mass / masses[0]) ** 0.25) for mass in masses]
        return [
            HeatmapPrediction(name, mask_score, find_largest_box(mask, size), label, heatmap, mask)
            for mask, mask_score in zip(masks, scores, strict=True)
        ]
