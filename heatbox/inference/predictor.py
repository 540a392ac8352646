"""The predictor that `heatbox.load` returns, and its results."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched, chain, pairwise
from math import ceil
from numbers import Real
from typing import Any, NamedTuple, overload

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from heatbox.errors import HeatboxError
from heatbox.inference.images import load_image, stack_images
from heatbox.inference.support_set import Support, configure_classes
from heatbox.io.images import ImageSource, Pixels, decode_image, is_single_image, to_image_iterable
from heatbox.maps import BoxRule, scale_boxes
from heatbox.networks import Network, VQANetwork
from heatbox.ops.postprocessing import (
    BoxPrediction,
    ClassPrediction,
    HeatmapPrediction,
    KnownLabels,
)
from heatbox.records import IGNORE_LABEL, Batch
from heatbox.utils import process
from heatbox.utils.device import autocast, select_device, select_inference_batch_size
from heatbox.visualization import drawing

LabelLookup = Callable[[ImageSource], KnownLabels]

_VISUALIZATION_SIZE_RANGE = (320, 1024)  # of the longer side, so that labels stay legible


@dataclass(frozen=True)
class ImageResult:
    """One image's objects, by descending score."""

    source: ImageSource = field(repr=False)
    width: int
    height: int
    objects: list[ClassPrediction]

    @property
    def boxed(self) -> list[BoxPrediction]:
        """The objects that have a box: all of them or none."""
        return [item for item in self.objects if isinstance(item, BoxPrediction)]

    @property
    def found(self) -> list[HeatmapPrediction]:
        """The objects that have a map: all of them or none."""
        return [item for item in self.objects if isinstance(item, HeatmapPrediction)]

    def as_dict(self) -> dict[str, Any]:
        objects = [item.as_dict((self.width, self.height)) for item in self.objects]
        name = os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None
        return {"image": name, "width": self.width, "height": self.height, "objects": objects}

    def mask(self, index: int = 0) -> NDArray[np.bool_]:
        """Return an object's foreground mask, as (height, width)."""
        if not self.objects:
            raise HeatboxError("the result has no objects, and so no masks")
        if not self.found:
            raise HeatboxError("this model has no maps, and so no masks")
        foreground = self.found[index].foreground * np.uint8(255)
        return np.asarray(cv2.resize(foreground, (self.width, self.height))) > 127

    def picture(self) -> Image.Image:
        """Draw the heatmaps and boxes on the image, resized to `_VISUALIZATION_SIZE_RANGE`."""
        image = decode_image(self.source, _VISUALIZATION_SIZE_RANGE[1] // 2).image
        scale = np.clip(max(image.size), *_VISUALIZATION_SIZE_RANGE) / max(image.size)
        image = image.resize((ceil(image.width * scale), ceil(image.height * scale)))
        if self.objects and not self.boxed:
            text = "\n".join(item.caption for item in self.objects)
            drawing.draw_text(image, text, (0, 0), drawing.PREDICTION_COLOR)
        if self.found:
            image = drawing.draw_heatmaps(image, [item.heatmap for item in self.found])
        boxes = scale_boxes([o.box for o in self.boxed], (self.width, self.height), image.size)
        captions = (item.caption for item in self.boxed)
        drawing.draw_objects(image, list(zip(boxes.tolist(), captions, strict=True)))
        return image


class _PreparedImage(NamedTuple):
    source: ImageSource
    size: tuple[int, int]
    pixels: Pixels
    labels: KnownLabels
    proposals: NDArray[Any] | None


class Predictor:
    """Call it with a path, a PIL image or an RGB array for an `ImageResult`, or many for a list.

    With `label`, that class is localized in every image instead of the predicted one.

    Attributes:
        top: The number of classes to return; for a detector, the maximum number of objects. With
            None, a single-label network returns its best class, and a multi-label network each
            class above `class_threshold`. If no class is, the result is empty for a network that
            was trained with negative images, and has the best class otherwise.
        min_score: Objects that score below this are dropped. It replaces the default cutoff of
            a multi-label network or a detector.
        tight_loose: Return the CAM paper's five candidate boxes instead.
        rule: Converts a map to a bounding box; by default, the network's rule. For a detector, its
            threshold is the minimum score.
    """

    def __init__(
        self,
        network: Network,
        device: str | None = None,
        support: Support | None = None,
        attributes: str | os.PathLike[str] | None = None,
        question: str | None = None,
    ) -> None:
        try:
            self.device = torch.device(device) if device else select_device()
            self.network = network.to(self.device)
        except (RuntimeError, AssertionError) as error:
            raise HeatboxError(f"cannot use the device {device}: {error}") from error
        self.network.freeze()
        configure_classes(self.network, support, attributes, self.device)
        if isinstance(network, VQANetwork):
            network.set_question(question)
        elif question is not None:
            raise HeatboxError("--question is for VQA models, such as vqa/scenes")
        self.question = question
        self.top: int | None = None
        self.min_score = None
        self.tight_loose = False
        self.rule: BoxRule = network.rule

    @property
    def min_score(self) -> float | None:
        return self._min_score

    @min_score.setter
    def min_score(self, value: float | None) -> None:
        if value is not None and not (isinstance(value, Real) and 0 <= value <= 1):
            raise HeatboxError(f"min_score must be a number from 0 to 1 or None, got {value!r}")
        self._min_score = value

    @overload
    def __call__(self, images: ImageSource, label: str | None = None) -> ImageResult: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self, images: Iterable[ImageSource], label: str | None = None
    ) -> list[ImageResult]: ...
    def __call__(self, images: Any, label: str | None = None) -> ImageResult | list[ImageResult]:
        results, known = [], None if label is None else self.create_constant_lookup(label)
        for result in self.stream(images, known):
            if isinstance(result, HeatboxError):
                raise result
            results.append(result)
        return results[0] if is_single_image(images) else results

    def create_constant_lookup(self, label: str) -> LabelLookup:
        labels = [self.network.classes.index(str(label))]
        return lambda _: labels

    def stream(
        self, images: Iterable[ImageSource], known: LabelLookup | None = None
    ) -> Iterator[ImageResult | HeatboxError]:
        """Yield results in input order, in constant memory; for an unreadable image, its error."""
        batch_size = select_inference_batch_size(self.device)
        with ThreadPoolExecutor(process.get_cpu_count()) as pool:
            batches = (
                [pool.submit(self._prepare, source, known) for source in sources]
                for sources in batched(to_image_iterable(images), batch_size, strict=False)
            )
            # `pairwise` submits the next batch, which is decoded while this one is predicted.
            for futures, _ in pairwise(chain(batches, [[]])):
                prepared = [future.result() for future in futures]
                results = self._predict([p for p in prepared if not isinstance(p, HeatboxError)])
                yield from (p if isinstance(p, HeatboxError) else next(results) for p in prepared)

    def _prepare(
        self, source: ImageSource, known: LabelLookup | None
    ) -> _PreparedImage | HeatboxError:
        try:
            labels = known(source) if known else None
            pixels, (image, size) = load_image(source, self.network.preprocessing)
        except HeatboxError as error:
            return error
        proposals = (
            self.network.search.propose_padded(np.asarray(image)) if self.network.search else None
        )
        return _PreparedImage(source, size, pixels, labels, proposals)

    def _predict(self, prepared: list[_PreparedImage]) -> Iterator[ImageResult]:
        sources, sizes, pixels, known_labels, proposals = zip(*prepared, strict=True)
        batch = Batch(
            torch.full((len(prepared), len(self.network.classes)), IGNORE_LABEL),
            stack_images(pixels, self.device),
            known_labels=[labels or () for labels in known_labels],
        )
        if self.network.search:
            batch.proposals = torch.from_numpy(np.stack(proposals)).to(self.device)
        with torch.no_grad(), autocast(self.device):
            prediction = self.network.predict_batch(batch).cpu()
        if prediction.logits.isnan().any():
            raise HeatboxError("the network's scores are NaN: its weights have diverged")
        postprocessor = replace(
            self.network.create_postprocessor(),
            rule_override=None if self.rule is self.network.rule else self.rule,
            top=self.top,
            min_score=self.min_score,
            tight_loose=self.tight_loose,
        )
        results = postprocessor(prediction, sizes, known_labels)
        for source, size, objects in zip(sources, sizes, results, strict=True):
            yield ImageResult(source, size[0], size[1], objects)
