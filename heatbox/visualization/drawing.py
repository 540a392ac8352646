"""Drawing primitives for heatmaps, bounding boxes, text and image grids."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil, sqrt

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from heatbox.maps import Heatmap, ShapeMap
from heatbox.records import Box
from heatbox.utils.escaping import escape_surrogates

PREDICTION_COLOR = "#ff2d55"
GROUND_TRUTH_COLOR = "#30ff6a"
SHAPE_COLOR = "#ffd60a"
_MAX_CAPTIONS = 20
_LEVELS = np.arange(256, dtype=np.uint8)[None]
_PALETTE = cv2.applyColorMap(_LEVELS, cv2.COLORMAP_TURBO)[..., ::-1].tobytes()
_OPACITY = [round(60 + 0.35 * level) for level in range(256)]  # low scores are more transparent


def draw_heatmaps(image: Image.Image, heatmaps: Sequence[Heatmap]) -> Image.Image:
    """Return an RGB `image` with the maximum of `heatmaps` overlaid, or a shape's outline."""
    if isinstance(first := heatmaps[0], ShapeMap):
        overlay, outline = image.copy(), first.shape.compute_outline(image.size).ravel().tolist()
        draw = ImageDraw.Draw(overlay, "RGBA")
        draw.polygon(outline, f"{SHAPE_COLOR}18", SHAPE_COLOR, _get_line_width(overlay))
        return overlay
    maximum = Image.fromarray(np.max([heatmap.levels for heatmap in heatmaps], axis=0))
    heat = maximum.resize(image.size, Image.Resampling.BILINEAR)
    opacity = heat.point(_OPACITY)
    heat.putpalette(_PALETTE)
    return Image.composite(heat.convert("RGB"), image, opacity)


def draw_segmentation(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return `image` colored by a `mask` of any size that has label + 1, and 0 for background."""
    values = Image.fromarray(mask.astype(np.uint8)).resize(image.size, Image.Resampling.NEAREST)
    opacity = values.point(lambda value: 170 * (0 < value < 255))
    colors = values.point(lambda value: (20 + 97 * value) % 256)
    colors.putpalette(_PALETTE)
    return Image.composite(colors.convert("RGB"), image, opacity)


def get_heatmap_color(score: float) -> tuple[int, ...]:
    level = round(255 * score)
    return tuple(_PALETTE[3 * level : 3 * level + 3])


def draw_box(image: Image.Image, box: Box, color: str, text: str = "") -> None:
    x0, y0, x1, y1 = box
    x1, y1 = min(x1, image.width) - 1, min(y1, image.height) - 1
    width = _get_line_width(image)
    ImageDraw.Draw(image).rectangle((x0, y0, max(x0, x1), max(y0, y1)), None, color, width)
    if text:
        draw_text(image, text, (x0, y0), color)


def draw_objects(image: Image.Image, objects: Sequence[tuple[Box, str]]) -> None:
    """Draw captioned boxes, sorted by descending score. Omit captions if there are too many."""
    for box, caption in reversed(objects):
        draw_box(image, box, PREDICTION_COLOR, caption if len(objects) <= _MAX_CAPTIONS else "")


def draw_text(image: Image.Image, text: str, origin: tuple[float, float], background: str) -> None:
    """Draw `text` on a filled rectangle at `origin`, shifted to stay inside `image`."""
    text = escape_surrogates(text)
    font = _load_font(max(12, round(max(image.size) / 40)), text.isascii())
    draw = ImageDraw.Draw(image)
    _, _, width, height = draw.textbbox((3, 2), text, font)
    x = max(0, min(origin[0], image.width - width - 3))
    y = max(0, min(origin[1], image.height - height - 2))
    draw.rectangle((x, y, x + width + 3, y + height + 2), background)
    draw.text((x + 3, y + 1), text, "white", font)


def draw_titled_rows(rows: Mapping[str, Sequence[Image.Image]], side: int) -> Image.Image:
    """Return a grid with one row of square tiles per title, which fills the first tile."""
    columns, tiles = max(map(len, rows.values())), []
    for title, row in rows.items():
        tiles.append(heading := Image.new("RGB", (side, side), "black"))
        draw_text(heading, "\n".join(title.split()), (0, 0), "black")
        tiles += [*row, *[Image.new("RGB", (side, side), "white")] * (columns - len(row))]
    return make_grid(tiles, 2, columns + 1)


def make_grid(tiles: Sequence[Image.Image], gap: int = 4, columns: int = 0) -> Image.Image:
    """Arrange `tiles` of equal size in a grid, which is about square if `columns` is 0."""
    columns = columns or ceil(sqrt(len(tiles) * tiles[0].height / tiles[0].width))
    width, height = tiles[0].width + gap, tiles[0].height + gap
    size = (columns * width - gap, ceil(len(tiles) / columns) * height - gap)
    grid = Image.new("RGB", size, "white")
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % columns * width, index // columns * height))
    return grid


def _get_line_width(image: Image.Image) -> int:
    return max(2, round(max(image.size) / 250))


@cache
def _load_font(size: int, ascii_only: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's built-in font lacks even accented letters, so other text uses DejaVu Sans."""
    if ascii_only:
        return ImageFont.load_default(size)
    import matplotlib  # slow to import

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)
