"""Private interfaces of W&B's libraries, for behavior that has no public one."""

from typing import Any

from wandb.proto import wandb_internal_pb2

# SIGKILL loses what has not been flushed, which by default is up to 15 seconds of records.
FREQUENT_FLUSH_SETTINGS = {"x_transaction_log_flush_interval": 1.0}


def parse_record(payload: bytes) -> Any:
    """Return the `Record` message that `payload`, from a transaction log, encodes."""
    protobuf: Any = wandb_internal_pb2  # its classes are generated at import
    return protobuf.Record.FromString(payload)


def create_flat_config_column(key: str) -> Any:
    """Return a parallel coordinates axis for `key`, whose dots the client would read as nesting."""
    from wandb_workspaces.reports.v2 import interface  # slow, and only `workspace` needs it

    class FlatConfigColumn(interface.ParallelCoordinatesPlotColumn):
        def _to_model(self) -> Any:
            column = super()._to_model()  # type: ignore[no-untyped-call]
            column.accessor = f"config:{key}.value"
            return column

    return FlatConfigColumn(interface.Config(key), key)
