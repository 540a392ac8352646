"""One heatmap with its predicted and ground truth bounding boxes."""

from functools import lru_cache

from PIL import Image

from heatbox.io.images import load_thumbnail
from heatbox.maps import BoxRule, scale_boxes
from heatbox.metrics.localization import ImageClassPrediction
from heatbox.records import Classes
from heatbox.visualization import drawing

_load_cached_thumbnail = lru_cache(128)(load_thumbnail)  # each validation draws the same images


class LocalizationTile:
    """A square thumbnail with one class's heatmap, and its predicted and ground truth boxes.

    The prediction's additional views, if any, are appended on the right.
    """

    def __init__(
        self, pair: ImageClassPrediction, classes: Classes, rule: BoxRule, side: int
    ) -> None:
        sample, heatmap = pair.ground_truth.sample, pair.get_heatmap()
        self.pair, self.name = pair, classes.names[pair.label]
        thumbnail = _load_cached_thumbnail(sample.path, sample.ignore_exif, side)
        self.overlay = drawing.draw_heatmaps(thumbnail, [heatmap])
        self.predicted = heatmap.box(rule, (side, side))
        boxes = sample.boxes(pair.label)
        self.true_boxes = scale_boxes(boxes, pair.ground_truth.size, (side, side)).tolist()
        self.caption = f"{self.name} {pair.score:.2f}"
        if sample.question:
            self.caption = f"{sample.question.text}\n{self.caption}"
        if pair.rank and not classes.multilabel:
            self.caption += f"\npredicted: {classes.names[pair.predicted_label]}"

    def draw(self) -> Image.Image:
        image = self.overlay.copy()
        for box in self.true_boxes:
            drawing.draw_box(image, box, drawing.GROUND_TRUTH_COLOR)
        drawing.draw_box(image, self.predicted, drawing.PREDICTION_COLOR)
        drawing.draw_text(image, self.caption, (0, image.height), "black")
        return self.append_views(image)

    def append_views(self, image: Image.Image) -> Image.Image:
        views = () if self.pair.views is None else self.pair.views.permute(0, 2, 3, 1).numpy()
        tiles = [image, *(Image.fromarray(view).resize(image.size) for view in views)]
        return drawing.make_grid(tiles, gap=0, columns=len(tiles))
