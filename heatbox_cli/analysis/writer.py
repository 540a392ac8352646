"""An analysis's table, files and W&B panels."""

from pathlib import Path
from typing import Any

import wandb

from heatbox.analyses.result import AnalysisResult, Chart, plot_charts
from heatbox.checkpoint.serialization import write_network
from heatbox.errors import HeatboxError
from heatbox.io.atomic import atomic_write, read_json, write_json
from heatbox_cli.runs.tables import print_table


def print_result(result: AnalysisResult) -> None:
    header, *rows = result.table
    print_table(header, ([*map(_format_cell, row)] for row in rows))


def write_result(result: AnalysisResult, stem: Path, metadata: dict[str, Any]) -> list[Path]:
    """Write the files whose paths begin with `stem`, and delete an earlier result's other images.

    Raises:
        HeatboxError: If that would overwrite a file that no analysis wrote.
    """
    json_path, chart_path = stem.with_suffix(".json"), stem.with_suffix(".png")
    previous_names = read_json(json_path, dict).get("files", [])
    if not previous_names and (existing := [p for p in (json_path, chart_path) if p.exists()]):
        raise HeatboxError(f"{existing[0]} is not from heatbox: move it, or choose another --out")
    paths = [json_path]
    if result.charts:
        paths.append(chart_path)
        with atomic_write(chart_path) as temporary_path:
            plot_charts(result.charts).savefig(temporary_path, format="png")
    for name, image in result.visualizations.items():
        paths.append(stem.with_name(f"{stem.name}_{name}.jpg"))
        with atomic_write(paths[-1]) as temporary_path:
            image.save(temporary_path, "JPEG", quality=90)
    if result.network:
        paths.append(stem.with_suffix(".ckpt"))
        write_network(result.network, paths[-1])
    names = [path.name for path in paths]
    write_json(json_path, metadata | result.values | {"files": names})
    for path in stem.parent.glob(f"{stem.name}_*.jpg"):
        if path.name in previous_names and path.name not in names:
            path.unlink()
    return paths


def build_panels(result: AnalysisResult, paths: list[Path]) -> dict[str, Any]:
    """Return W&B media for the result's table and charts, and for the images among `paths`."""
    header, *rows = result.table
    panels: dict[str, Any] = {"table": wandb.Table(header, rows)}
    panels |= {f"chart{n}": _build_chart_panel(chart) for n, chart in enumerate(result.charts, 1)}
    return panels | {p.stem: wandb.Image(str(p)) for p in paths if p.suffix in (".png", ".jpg")}


def _format_cell(value: object) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _build_chart_panel(chart: Chart) -> Any:
    x, y = chart.x_label or "kind", chart.y_label
    rows = [[name, *point] for name, xy in chart.series.items() for point in zip(*xy, strict=True)]
    table = wandb.Table(["series", x, y], rows)
    if chart.kind == "line":
        return wandb.plot.line(table, x, y, "series", chart.title)
    return wandb.plot.scatter(table, x, y, chart.title) if chart.kind == "scatter" else table
