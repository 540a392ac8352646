"""The W&B workspace that `heatbox workspace` saves."""

from typing import Any

from wandb_workspaces.reports.v2 import interface as panels
from wandb_workspaces.workspaces.interface import Section, Workspace, WorkspaceSettings

from heatbox.protocol.metric_names import METRICS, is_higher_better
from heatbox_cli.tracking.wandb_internals import create_flat_config_column

_LOCALIZATION_METRICS = [
    m for m in METRICS if is_higher_better(m) and not m.startswith(("map", "box_"))
]
_BOX_METRICS = [m for m in METRICS if m.startswith("box_")]  # only `test` computes them
_DETECTION_METRICS = ("map", "map_area")
_ZERO_SHOT_METRICS = (
    "generalised_harmonic", "generalised_seen", "generalised_unseen", "unseen_accuracy"
)  # fmt: skip
_DEFAULT_EPISODE_METRICS = tuple(f"accuracy_{n}way_{k}shot" for n in (5, 20) for k in (1, 5))
_EPISODE_PATTERN = r"^val/accuracy_\d+way_\d+shot$"
_OPTIMIZER_OPTIONS = ("model.lr", "model.weight_decay", "model.warmup", "data.batch_size")
# The axes of each sweep plot, by metric. R-CNN and the probes have no optimizer of their own.
_SWEEP_AXES = {
    "gt_known_loc": _OPTIMIZER_OPTIONS,
    "map": ("model.dropout", "model.head_channels", "model.nms_iou", "model.proposals"),
    "accuracy": ("model.lr", "model.weight_decay", "data.ways", "data.shots"),
    "generalised_harmonic": _OPTIMIZER_OPTIONS,
    "top1": ("model.backbone", "model.image_size"),
}


def build_workspace(entity: str, project: str, name: str) -> Workspace:
    """Return a view with panels for what each kind of method logs."""

    def plot_lines(split: str, *names: str) -> list[Any]:
        return [panels.LinePlot(title=f"{split}/{name}", y=[f"{split}/{name}"]) for name in names]

    def plot_test_bars(*names: str) -> Any:
        return panels.BarPlot(title="test", metrics=[f"test/{name}" for name in names])

    def plot_curves(key: str, x_name: str) -> Any:
        fields = {name: name for name in ("step", "lineKey", "lineVal")}
        strings = {"title": key.replace("/", ": ").replace("_", " "), "xname": x_name}
        chart = panels.CustomChart.from_table(f"{key}_table", fields, strings)
        chart.chart_name = "wandb/lineseries/v0"
        return chart

    def show_tables(split: str, *names: str) -> list[Any]:
        return [panels.WeavePanelSummaryTable(table_name=f"{split}/{name}") for name in names]

    def show_report(split: str) -> list[Any]:
        curves = plot_curves(f"{split}/accuracy_by_threshold", "threshold")
        return [curves, *show_tables(split, "predictions", "per_class")]

    def show_media(name: str) -> list[Any]:
        keys = (f"val/{name}", f"val/best_{name}", f"test/{name}")
        return [panels.MediaBrowser(title=key, media_keys=[key]) for key in keys]

    sections = {
        "Pictures": show_media("pictures"),
        "Validation": plot_lines("val", *_LOCALIZATION_METRICS, "threshold", "loss"),
        "Best checkpoint": show_report("val"),
        "Test": [plot_test_bars(*_LOCALIZATION_METRICS, *_BOX_METRICS), *show_report("test")],
        "Detection": [
            *plot_lines("val", *_DETECTION_METRICS),
            plot_test_bars(*_DETECTION_METRICS, *_BOX_METRICS),
            *(plot_curves(f"{split}/precision_recall", "recall") for split in ("val", "test")),
            *show_tables("val", "per_class"),
            *show_tables("test", "per_class"),
        ],
        "Few-shot": [
            *plot_lines("val", "accuracy"),
            panels.LinePlot(title="val: accuracy by episode size", metric_regex=_EPISODE_PATTERN),
            plot_test_bars("accuracy", *_DEFAULT_EPISODE_METRICS),
            *show_media("mistakes"),
        ],
        "Zero-shot": [*plot_lines("val", *_ZERO_SHOT_METRICS), plot_test_bars(*_ZERO_SHOT_METRICS)],
        "Training": [
            *plot_lines("train", "loss", "lr"),
            *plot_lines("speed", "images_per_second", "data_wait"),
        ],
        "Sweeps": [panel for name in _SWEEP_AXES for panel in _build_sweep_panels(name)],
    }
    return Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[Section(title, panels=items, is_open=True) for title, items in sections.items()],
        settings=WorkspaceSettings(x_axis="trainer/global_step"),
    )


def _build_sweep_panels(metric: str) -> list[Any]:
    key = f"val/{metric}"
    columns = [create_flat_config_column(name) for name in _SWEEP_AXES[metric]]
    columns.append(panels.ParallelCoordinatesPlotColumn(panels.SummaryMetric(key)))
    return [panels.ParallelCoordinatesPlot(columns, title=key), panels.ParameterImportancePlot(key)]
