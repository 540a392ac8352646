"""Visualization of few-shot and zero-shot episodes."""

from collections.abc import Callable, Sequence
from itertools import islice

from PIL import Image, ImageDraw

from heatbox.records import Comparison
from heatbox.visualization import drawing

ImageLoader = Callable[[int], Image.Image]  # loads the image at an index of the split

_MAX_CLASSES = 20


def draw_score_matrix(
    comparison: Comparison, load_image: ImageLoader, row_count: int, side: int
) -> Image.Image:
    """Draw the scores of up to `row_count` queries (rows) for each class (columns).

    The ground truth class has a green border, and an incorrect prediction a red one.
    """
    columns = range(min(len(comparison.names), _MAX_CLASSES))
    tiles = [Image.new("RGB", (side, side), "white")]
    tiles += [_draw_class(comparison, column, load_image, side) for column in columns]
    visible_rows = (row for row, label in enumerate(comparison.answers) if label in columns)
    for row in islice(visible_rows, row_count):
        tiles.append(load_image(comparison.queries[row]).resize((side, side)))
        for column in columns:
            score = float(comparison.scores[row, column])
            tile = Image.new("RGB", (side, side), drawing.get_heatmap_color(score))
            drawing.draw_text(tile, f"{score:.2f}", (side / 2 - 15, side / 2 - 9), "black")
            if column == comparison.answers[row]:
                _draw_border(tile, drawing.GROUND_TRUTH_COLOR)
            elif column == comparison.predicted_label(row):
                _draw_border(tile, drawing.PREDICTION_COLOR)
            tiles.append(tile)
    return drawing.make_grid(tiles, gap=2, columns=len(columns) + 1)


def draw_misclassifications(
    comparisons: Sequence[Comparison], load_image: ImageLoader, count: int, side: int
) -> Image.Image | None:
    """Draw the first `count` errors as query, ground truth (green) and prediction (red)."""
    errors = (
        (comparison, row)
        for comparison in comparisons
        for row, label in enumerate(comparison.answers)
        if comparison.predicted_label(row) != label
    )
    strips = []
    for comparison, row in islice(errors, count):
        tiles = [load_image(comparison.queries[row]).resize((side, side))]
        border_colors = {
            comparison.answers[row]: drawing.GROUND_TRUTH_COLOR,
            comparison.predicted_label(row): drawing.PREDICTION_COLOR,
        }
        for column, color in border_colors.items():
            tiles.append(tile := _draw_class(comparison, column, load_image, side))
            _draw_border(tile, color)
            drawing.draw_text(tile, f"{comparison.scores[row, column]:.2f}", (0, 0), "black")
        strips.append(drawing.make_grid(tiles, gap=0, columns=3))
    return drawing.make_grid(strips, gap=12) if strips else None


def _draw_class(comparison: Comparison, column: int, load: ImageLoader, side: int) -> Image.Image:
    """Return a support image of the class, or its name if it has none."""
    if comparison.examples:
        return load(comparison.examples[column]).resize((side, side))
    tile = Image.new("RGB", (side, side), "#444444")
    drawing.draw_text(tile, "\n".join(comparison.names[column].split()), (4, side // 4), "#444444")
    return tile


def _draw_border(tile: Image.Image, color: str) -> None:
    ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, tile.height - 1), None, color, 4)
