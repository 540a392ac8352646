"""The segments of a W&B run: one transaction log for each command that has logged to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heatbox.io.atomic import read_json, write_json
from heatbox_cli.tracking.log import read_run_record, read_summary, repair_log


@dataclass(frozen=True)
class Segment:
    path: Path
    project: str
    entity: str
    start_time: int  # in nanoseconds

    @property
    def is_uploaded(self) -> bool:
        return not _needs_sync(self.path)


def repair_logs(directory: Path) -> None:
    """Make the offline logs in `directory` acceptable to `wandb sync`. None may be open."""
    for path in filter(_needs_sync, directory.glob("wandb/offline-run-*/*.wandb")):
        repair_log(path)


def list_segments(directory: Path, run_id: str) -> list[Segment]:
    """Return the segments of `run_id` in `directory`, in the order that `wandb sync` uses."""
    segments = [
        Segment(path, record.project, record.entity, record.start_time.ToNanoseconds())
        for path in directory.glob("wandb/*run-*/*.wandb")
        if (record := read_run_record(path)) is not None and record.run_id == run_id
    ]
    return sorted(segments, key=lambda segment: segment.start_time)


def merge_summaries(segments: list[Segment]) -> dict[str, Any]:
    return {key: value for segment in segments for key, value in read_summary(segment.path).items()}


def update_state(directory: Path, run_id: str) -> dict[str, Any]:
    """Return the run's `project`, `entity` and `summary` after all of its segments.

    They are also stored, so that they outlast the logs that `wandb clean` deletes.
    """
    path = directory / "wandb" / "heatbox-state.json"
    state: dict[str, Any] = read_json(path, dict)
    if state.get("run_id") != run_id:
        state = {"run_id": run_id, "project": "", "entity": "", "summary": {}, "segments": []}
    segments = list_segments(directory, run_id)
    if unread := [s for s in segments if s.path.parent.name not in state["segments"]]:
        state |= {"project": unread[-1].project, "entity": unread[-1].entity}
        state["summary"] |= merge_summaries(unread)
        state["segments"] = [segment.path.parent.name for segment in segments]
        write_json(path, state)
    return state


def _needs_sync(path: Path) -> bool:
    is_offline = path.parent.name.startswith("offline-")
    return is_offline and not path.with_suffix(".wandb.synced").exists()
