"""Visualization of detections."""

from collections.abc import Sequence
from typing import cast

from PIL import Image

from heatbox.io.images import load_thumbnail
from heatbox.maps import scale_boxes
from heatbox.metrics.detection import ImageDetections
from heatbox.records import Box
from heatbox.visualization import drawing

LabeledBox = tuple[Box, int, float]  # bounding box, class index and score


class DetectionTile:
    """A square thumbnail with its ground truth and the detections that reach `threshold`."""

    def __init__(
        self, image: ImageDetections, names: Sequence[str], threshold: float, side: int
    ) -> None:
        sample = image.ground_truth.sample
        detections = image.found.select(image.found.scores >= threshold)
        self.names = names
        self.plain = load_thumbnail(sample.path, sample.ignore_exif, side)

        def scale(box: Box) -> Box:
            return cast(Box, scale_boxes(box, image.ground_truth.size, (side, side))[0].tolist())

        self.true_boxes: list[LabeledBox] = [(scale(i.box), i.label, 1.0) for i in sample.instances]
        rows = zip(detections.boxes, detections.labels, detections.scores, strict=True)
        self.predicted: list[LabeledBox] = [(scale(box), int(n), float(s)) for box, n, s in rows]

    def draw(self) -> Image.Image:
        image = self.plain.copy()
        for box, _, _ in self.true_boxes:
            drawing.draw_box(image, box, drawing.GROUND_TRUTH_COLOR)
        captioned = [(box, f"{self.names[n]} {score:.2f}") for box, n, score in self.predicted]
        drawing.draw_objects(image, captioned)
        return image
