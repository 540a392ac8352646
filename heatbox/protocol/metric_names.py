"""Metric names, and how each metric is ordered, monitored and formatted."""

from typing import Literal, NamedTuple

WANDB_STATUS = "W&B: logging"  # the prefix of the output line with a run's W&B destination

LOSS = "loss"  # the only metric that is not a fraction
CONFIDENCE_SUFFIX = "_ci95"  # marks the half-width of a metric's 95% confidence interval
# The GC-Net paper's error rates, each with the metric that it is the complement of.
ERROR_RATES = {
    "cla_err_top1": "top1",
    "cla_err_top5": "top5",
    "loc_err_top1": "top1_loc",
    "loc_err_top5": "top5_loc",
}
_COLLAPSES = {"empty_shapes": ("nothing", "Lower"), "full_shapes": ("the whole image", "Raise")}
_MIN_COLLAPSED_FRACTION = 0.8


class MetricSpec(NamedTuple):
    name: str
    goal: Literal["maximize", "minimize", "none"] = "maximize"
    monitor_priority: int | None = None  # the lowest available one selects best.ckpt by default
    in_progress_bar: bool = False
    is_sorted_first: bool = True  # if False, tables list it alphabetically after the others


METRIC_SPECS = (
    MetricSpec("top1", monitor_priority=4, in_progress_bar=True),
    MetricSpec("top5"),
    MetricSpec("vqa_accuracy", monitor_priority=0),
    MetricSpec("label_ap", monitor_priority=3, in_progress_bar=True),
    MetricSpec("gt_known_loc", monitor_priority=2, in_progress_bar=True),
    MetricSpec("top1_loc", monitor_priority=1),
    MetricSpec("top5_loc"),
    MetricSpec("top5_loc_heuristic"),
    MetricSpec("max_box_acc"),
    MetricSpec("centre_max_box_acc", "none"),
    MetricSpec("max_box_acc_v2"),
    MetricSpec("centre_max_box_acc_v2", "none"),
    MetricSpec("pxap"),
    MetricSpec("centre_pxap", "none"),
    MetricSpec("map", monitor_priority=8, in_progress_bar=True),
    MetricSpec("map_area"),
    *(MetricSpec(name) for name in ("box_precision", "box_recall", "box_ap")),
    MetricSpec("threshold", "none"),
    MetricSpec("accuracy", monitor_priority=5, in_progress_bar=True, is_sorted_first=False),
    MetricSpec("generalised_harmonic", monitor_priority=6, is_sorted_first=False),
    MetricSpec("unseen_accuracy", in_progress_bar=True, is_sorted_first=False),
    MetricSpec("dice", monitor_priority=7, in_progress_bar=True, is_sorted_first=False),
    *(MetricSpec(n, "minimize", is_sorted_first=False) for n in (LOSS, *ERROR_RATES, *_COLLAPSES)),
)
METRICS = tuple(spec.name for spec in METRIC_SPECS if spec.is_sorted_first)
_GOALS = {spec.name: spec.goal for spec in METRIC_SPECS}


def list_default_monitors() -> list[str]:
    """Return the metrics that may select best.ckpt, in order of priority."""
    ranked = [(s.monitor_priority, s.name) for s in METRIC_SPECS if s.monitor_priority is not None]
    return [f"val/{name}" for _, name in sorted(ranked)]


def get_metric_sort_key(key: str) -> tuple[int, str]:
    name = key.rpartition("/")[2]
    return (METRICS.index(name) if name in METRICS else len(METRICS)), name


def is_higher_better(key: str) -> bool:
    """Whether a higher value means a better model."""
    name = key.rpartition("/")[2]
    return _GOALS.get(name, "maximize") == "maximize" and not name.endswith(CONFIDENCE_SUFFIX)


def is_loss(key: str) -> bool:
    return key.rpartition("/")[2] == LOSS


def format_metric(key: str, value: float | None) -> str:
    """Format a loss as it is, and any other metric as a percentage."""
    if value is None:
        return ""
    return f"{value:.4f}" if is_loss(key) else f"{100 * value:.1f}"


def parse_monitor(monitor: str) -> tuple[str, bool]:
    """Return the metric that `monitor` names, and whether to maximize it.

    Errors and the loss are minimized and all else is maximized, unless `monitor` starts with
    `min:` or `max:`.
    """
    if monitor.startswith(("min:", "max:")):
        return monitor[4:], monitor.startswith("max:")
    return monitor, _GOALS.get(monitor.rpartition("/")[2]) != "minimize"


def format_monitor(metric: str, maximize: bool) -> str:
    """Return the shortest text that `parse_monitor` turns into these arguments."""
    if parse_monitor(metric) == (metric, maximize):
        return metric
    return f"{'max' if maximize else 'min'}:{metric}"


def get_collapse_warnings(results: dict[str, float]) -> list[str]:
    """Return a warning for each split in which nearly all shapes are empty or fill the image."""
    warnings = []
    for key, fraction in results.items():
        split, _, name = key.partition("/")
        if name in _COLLAPSES and fraction >= _MIN_COLLAPSED_FRACTION:
            extent, advice = _COLLAPSES[name]
            warnings.append(
                f"The detector has collapsed to {extent} on {fraction:.0%} of the {split} images. "
                f"{advice} --model.area_weight, or change --model.lr."
            )
    return warnings
