"""Visualizes heatmaps and bounding boxes for a fixed set of images, after each evaluation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from PIL import Image
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.trainer.states import TrainerFn

from callbacks.evaluation import EvaluationCallback, get_module, get_wandb_logger
from heatbox.errors import HeatboxError
from heatbox.io.atomic import atomic_write, remove_path
from heatbox.metrics.detection import ImageDetections
from heatbox.metrics.localization import ImageClassPrediction
from heatbox.records import Comparison
from heatbox.visualization import drawing
from heatbox.visualization.detections import DetectionTile, LabeledBox
from heatbox.visualization.episodes import draw_misclassifications, draw_score_matrix
from heatbox.visualization.localization import LocalizationTile

_MAX_COUNT = 108  # W&B's limit on images per key


def _build_box_layer(
    name: str, boxes: Iterable[LabeledBox], names: dict[int, str], caption: str = ""
) -> dict[str, Any]:
    """Return a W&B bounding box overlay. W&B colors the boxes by class index."""
    data = [
        {
            "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
            "domain": "pixel",
            "class_id": label,
            "box_caption": caption or names[label],
            "scores": {"score": score},
        }
        for box, label, score in boxes
    ]
    return {name: {"box_data": data, "class_labels": names}}


def _to_wandb_image(tile: LocalizationTile) -> wandb.Image:
    predicted = [(tile.predicted, 0, tile.pair.score)]
    boxes = _build_box_layer("predicted", predicted, {0: "predicted"}, tile.name)
    boxes |= _build_box_layer(
        "true", [(box, 1, 1.0) for box in tile.true_boxes], {1: "true"}, tile.name
    )
    caption, image = tile.caption.replace("\n", ", "), tile.append_views(tile.overlay)
    return wandb.Image(image, caption=caption, boxes=boxes, file_type="jpg")


def _to_wandb_detection_image(tile: DetectionTile) -> wandb.Image:
    names = dict(enumerate(tile.names))
    boxes = _build_box_layer("predicted", tile.predicted, names)
    boxes |= _build_box_layer("true", tile.true_boxes, names)
    return wandb.Image(tile.plain, boxes=boxes, file_type="jpg")


class VisualizationLogger(EvaluationCallback[ImageClassPrediction]):
    """Writes heatmaps, detections or episode scores to the run's pictures/ and to W&B.

    Args:
        count: The number of images, evenly spaced among those with a label. 0 disables it.
        side: Their side length in pixels.
    """

    def __init__(self, count: int = 16, side: int = 224) -> None:
        if not 0 <= count <= _MAX_COUNT:
            raise HeatboxError(f"pictures.count must be in [0, {_MAX_COUNT}], got {count}")
        if not 32 <= side <= 2048:
            raise HeatboxError(f"pictures.side must be in [32, 2048], got {side}")
        self.count, self.side = count, side

    def is_active(self, trainer: Trainer) -> bool:
        return self.count > 0 and super().is_active(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._sample_indices: set[int] | None = None

    def process_batch(
        self, trainer: Trainer, predictions: list[ImageClassPrediction]
    ) -> list[ImageClassPrediction]:
        if self._sample_indices is None:
            module = get_module(trainer)
            labeled = [
                n for n, sample in enumerate(module.data.samples[module.split]) if sample.labels
            ]
            self._sample_indices = set(self._select_evenly(labeled))
        by_sample = {item.ground_truth.sample_index: item for item in predictions}
        return [item for index, item in by_sample.items() if index in self._sample_indices]

    def write_results(self, trainer: Trainer, items: list[ImageClassPrediction]) -> None:
        result = get_module(trainer).evaluation
        if items:
            self._log_heatmaps(trainer, items)
        elif result.detections:
            self._log_detections(trainer, result.detections)
        elif result.comparisons:
            self._log_comparisons(trainer, result.comparisons)

    def _select_evenly[Element](self, elements: Sequence[Element]) -> list[Element]:
        indices = np.linspace(0, len(elements) - 1, self.count, dtype=int)
        return [elements[index] for index in sorted(set(indices.tolist()))]

    def _log_heatmaps(self, trainer: Trainer, items: list[ImageClassPrediction]) -> None:
        network = get_module(trainer).network
        items.sort(key=lambda item: item.ground_truth.sample_index)
        tiles = [LocalizationTile(item, network.classes, network.rule, self.side) for item in items]
        grid = drawing.make_grid([tile.draw() for tile in tiles])
        _log_grid(trainer, "", grid, map(_to_wandb_image, tiles))

    def _log_detections(self, trainer: Trainer, images: Sequence[ImageDetections]) -> None:
        network, size = get_module(trainer).network, self.side * 3 // 2  # objects may be small
        names, threshold = network.classes.names, network.rule.threshold
        tiles = [
            DetectionTile(image, names, threshold, size) for image in self._select_evenly(images)
        ]
        grid = drawing.make_grid([tile.draw() for tile in tiles])
        _log_grid(trainer, "", grid, map(_to_wandb_detection_image, tiles))

    def _log_comparisons(self, trainer: Trainer, comparisons: Sequence[Comparison]) -> None:
        module, size = get_module(trainer), self.side * 3 // 8  # a row has up to 21 images

        def load_image(index: int) -> Image.Image:
            return module.data.load_image(module.split, index, size)

        grids = {
            "": draw_score_matrix(comparisons[0], load_image, self.count, size),
            "mistakes": draw_misclassifications(comparisons, load_image, self.count, size),
        }
        for name, grid in grids.items():
            _log_grid(trainer, name, grid, (wandb.Image(g, file_type="jpg") for g in [grid]))


def _log_grid(
    trainer: Trainer, name: str, grid: Image.Image | None, wandb_images: Iterable[wandb.Image]
) -> None:
    """Save `grid`, or delete the outdated file if it is None. `wandb_images` is read lazily."""
    split, is_fitting = get_module(trainer).split, trainer.state.fn == TrainerFn.FITTING
    stem = "_".join(filter(None, (split, name, f"epoch{trainer.current_epoch:03d}" * is_fitting)))
    path = Path(trainer.default_root_dir) / "pictures" / f"{stem}.jpg"
    if grid is None:
        return remove_path(path)
    with atomic_write(path) as temporary_path:
        grid.save(temporary_path, "JPEG", quality=90)
    if logger := get_wandb_logger(trainer):
        prefix = "" if is_fitting or split == "test" else "best_"
        images: Any = {f"{split}/{prefix}{name or 'pictures'}": list(wandb_images)}
        logger.log_metrics(images, trainer.global_step)
