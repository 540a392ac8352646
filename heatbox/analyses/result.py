"""The result of an analysis, and the plot of its charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from heatbox.networks import SerializableModule

_MAX_COLUMNS = 3


class Chart(NamedTuple):
    kind: Literal["line", "scatter", "bar"]
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, tuple[Sequence[Any], Sequence[Any]]]  # x and y values, by name


@dataclass
class AnalysisResult:
    values: dict[str, Any]  # serializable, for the JSON file
    table: list[list[Any]]  # the header, then the rows
    charts: list[Chart] = field(default_factory=list)
    visualizations: dict[str, Image.Image] = field(default_factory=dict)
    network: SerializableModule | None = None  # trained by the analysis, for `predict`


def to_pil_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy())


@rc_context({"text.parse_math": False})  # a run's name stays text
def plot_charts(charts: Sequence[Chart]) -> Figure:
    column_count, row_count = min(len(charts), _MAX_COLUMNS), ceil(len(charts) / _MAX_COLUMNS)
    figure = Figure((5.5 * column_count, 4.2 * row_count), layout="constrained")
    for position, chart in enumerate(charts, 1):
        axes = figure.add_subplot(row_count, column_count, position)
        axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
        artists: list[Any] = []
        for index, (xs, ys) in enumerate(chart.series.values()):
            heights = np.array(ys, float)
            if chart.kind == "bar":
                width = 0.8 / len(chart.series)
                positions = np.arange(len(xs)) - 0.4 + (index + 0.5) * width
                artists.append(axes.bar(positions, heights, width))
                axes.set_xticks(range(len(xs)), xs)
            else:
                artists += axes.plot(xs, heights, "o-" if chart.kind == "line" else "o", alpha=0.8)
        if chart.kind == "scatter":
            axes.axline((0.5, 0.5), slope=1, color="gray", linewidth=0.8)
        axes.legend(artists, list(chart.series), fontsize="small")
    return figure
