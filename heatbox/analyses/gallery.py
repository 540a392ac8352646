"""Galleries of image crops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from heatbox.io.images import decode_image
from heatbox.maps import scale_boxes
from heatbox.records import Box, Sample
from heatbox.visualization import drawing

_TILE_SIZE = 112
_MARGIN = 0.12  # the context around a box, as a fraction of its size


class GalleryItem(NamedTuple):
    sample: Sample
    box: Box  # normalized XYXY
    caption: str = ""

    def draw_tile(self) -> Image.Image:
        sample = self.sample
        image = decode_image(sample.path, 4 * _TILE_SIZE, ignore_exif=sample.ignore_exif).image
        x0, y0, x1, y1 = scale_boxes(self.box, (1, 1), image.size)[0].tolist()
        dx, dy = _MARGIN * (x1 - x0) + 1, _MARGIN * (y1 - y0) + 1
        tile = image.crop((x0 - dx, y0 - dy, x1 + dx, y1 + dy)).resize((_TILE_SIZE, _TILE_SIZE))
        inset = _TILE_SIZE * _MARGIN / (1 + 2 * _MARGIN)
        box = inset, inset, _TILE_SIZE - inset, _TILE_SIZE - inset
        drawing.draw_box(tile, box, drawing.PREDICTION_COLOR)
        if self.caption:
            drawing.draw_text(tile, self.caption, (0, _TILE_SIZE), "black")
        return tile


def draw_gallery(rows: Mapping[str, Sequence[GalleryItem]]) -> dict[str, Image.Image]:
    """Return `AnalysisResult.visualizations` for titled `rows`. It is empty if all rows are."""
    tiles = {title: [item.draw_tile() for item in row] for title, row in rows.items()}
    return {"gallery": drawing.draw_titled_rows(tiles, _TILE_SIZE)} if any(rows.values()) else {}
