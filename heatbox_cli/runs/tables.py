"""Tables of results."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from heatbox.protocol.metric_names import (
    format_metric,
    get_collapse_warnings,
    get_metric_sort_key,
    is_higher_better,
)
from heatbox_cli.runs.run_directory import RunDirectory, get_essential_options

_SPLITS = ("val", "test")


class Row(NamedTuple):
    name: str
    cells: list[str]
    best: str | None = None  # the text of the cells to highlight


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table()
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # as plain strings, brackets would be read as markup
    console = Console()
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def print_results(run: RunDirectory) -> None:
    """Print the run's metrics and the paths of its outputs."""
    if metrics := run.metrics:
        splits = [split for split in _SPLITS if any(key.startswith(split) for key in metrics)]
        names = sorted({key.partition("/")[2] for key in metrics}, key=get_metric_sort_key)
        rows = (
            [name, *(format_metric(name, metrics.get(f"{s}/{name}")) for s in splits)]
            for name in names
        )
        print_table(["metric, %", *splits], rows)
        for warning in get_collapse_warnings(metrics):
            print(warning)
    print(f"Run: {run.path}")
    if run.visualization_directory.exists():
        print(f"Visualizations: {run.visualization_directory}")


def get_run_names(runs: Sequence[RunDirectory]) -> list[str]:
    """Return the runs' paths, relative to their common parent directory."""
    paths = [run.path.resolve() for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    names = [os.path.relpath(path, common) for path in paths]
    return [n if run.finished else f"{n} (unfinished)" for n, run in zip(names, runs, strict=True)]


def build_metric_rows(runs: Sequence[RunDirectory]) -> list[Row]:
    metrics, rows = [run.metrics for run in runs], []
    keys = {key for values in metrics for key in values}
    for key in sorted(keys, key=lambda key: (key.startswith("test"), get_metric_sort_key(key))):
        values = [run_metrics.get(key) for run_metrics in metrics]
        distinct_values = {value for value in values if value is not None}
        has_best = len(distinct_values) > 1 and is_higher_better(key)
        best = f"{100 * max(distinct_values):.1f}" if has_best else None
        rows.append(Row(key, [format_metric(key, value) for value in values], best))
    return rows


def find_differing_settings(runs: Sequence[RunDirectory]) -> list[Row]:
    configs = [get_essential_options(run.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    rows = (Row(key, [str(config.get(key, "")) for config in configs]) for key in keys)
    return [row for row in rows if len(set(row.cells)) > 1]
