"""A self-contained HTML report that compares runs. It needs no script, account or network."""

from base64 import b64encode
from collections.abc import Sequence
from io import StringIO
from pathlib import Path

from jinja2 import Environment
from matplotlib import rc_context
from matplotlib.figure import Figure

from heatbox.protocol.metric_names import get_metric_sort_key, is_higher_better
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.runs.tables import Row

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")


def render_comparison_page(
    runs: Sequence[RunDirectory], names: list[str], metrics: list[Row], settings: list[Row]
) -> str:
    curves = [run.curves for run in runs]
    colors = [_COLORS[index % len(_COLORS)] for index in range(len(runs))]
    keys = {key for rows in curves for row in rows for key in row if "/" in key}
    chart_keys = sorted(
        (key for key in keys if key == "train/loss" or is_higher_better(key)),
        key=lambda key: (key != "train/loss", get_metric_sort_key(key)),
    )
    images = {split: [_encode_image(run, split) for run in runs] for split in ("val", "test")}
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(
        names=names,
        colors=colors,
        tables={"Results, %": metrics, "Settings that differ": settings},
        charts={key: _render_chart(key, curves, colors) for key in chart_keys},
        visualizations={split: encoded for split, encoded in images.items() if any(encoded)},
    )


@rc_context({"svg.fonttype": "none", "font.size": 8})  # text stays text
def _render_chart(key: str, curves: list[list[dict[str, float]]], colors: list[str]) -> str:
    """Return an `<svg>` element with one line per run. Its only text is the tick labels."""
    scale = 1 if key.startswith("train/") else 100
    axes = (figure := Figure((3.2, 1.9))).add_axes((0.15, 0.12, 0.82, 0.8))
    for curve, color in zip(curves, colors, strict=True):
        rows = [row for row in curve if key in row]
        epochs, values = [row["epoch"] + 1 for row in rows], [row[key] * scale for row in rows]
        axes.plot(epochs, values, ".-", color=color)
    axes.set_xlim(left=0)
    axes.locator_params("x", integer=True)
    axes.grid(axis="y", color="#dddddd")
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(svg := StringIO(), format="svg", metadata=metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _encode_image(run: RunDirectory, split: str) -> str | None:
    """Return the run's latest visualization of `split`, as a JPEG in Base64."""
    directory = run.visualization_directory
    paths = [*sorted(directory.glob(f"{split}_epoch*.jpg")), *directory.glob(f"{split}.jpg")]
    return b64encode(paths[-1].read_bytes()).decode() if paths else None
