"""The `fit` option by which a sweep's metric selects `best.ckpt`, under both runners."""

from collections.abc import Sequence

from heatbox.protocol.metric_names import format_monitor

MONITOR_OPTION = "--checkpoints.monitor"


def get_monitor_arguments(arguments: Sequence[str], metric: str, maximize: bool) -> list[str]:
    """Return the option that monitors `metric`, or nothing if `arguments` set the monitor."""
    if any(token.partition("=")[0] in (MONITOR_OPTION, "--checkpoints") for token in arguments):
        return []
    return [f"{MONITOR_OPTION}={format_monitor(metric, maximize)}"]
