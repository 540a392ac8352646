"""An evaluator for metrics that need the outputs of a whole split at once."""

from collections.abc import Callable

from torch import Tensor

from heatbox.metrics.evaluator import EvaluationResult, validate_finite
from heatbox.records import Batch
from heatbox.utils.distributed import all_gather_objects


class GatheringEvaluator:
    """Passes `score_split` all ranks' outputs, as one (sample_count, ...) CPU tensor.

    The result is empty unless every sample was evaluated, as under `fast_dev_run`.
    """

    def __init__(
        self, sample_count: int, world_size: int, score_split: Callable[[Tensor], EvaluationResult]
    ) -> None:
        self.sample_count, self.world_size, self.score_split = sample_count, world_size, score_split
        self.reset()

    def reset(self) -> None:
        self._outputs: Tensor | None = None  # filled in place, because it may take gigabytes
        self._stored_indices: set[int] = set()
        self._pending: list[tuple[list[int], Tensor]] = []

    def update(self, output: Tensor | None, batch: Batch) -> None:
        if output is not None and self.world_size > 1:
            self._pending.append((batch.indices, output))
        elif output is not None:
            self._store_outputs(batch.indices, output)

    def compute(self) -> EvaluationResult:
        for indices, output in all_gather_objects(self._pending):
            self._store_outputs(indices, output)
        self._pending = []
        if self._outputs is None or len(self._stored_indices) < self.sample_count:
            return EvaluationResult()
        return self.score_split(self._outputs)

    def _store_outputs(self, indices: list[int], output: Tensor) -> None:
        validate_finite(output)  # after the gather, so that every rank raises
        if self._outputs is None:
            self._outputs = output.new_empty(self.sample_count, *output.shape[1:])
        self._outputs[indices] = output
        self._stored_indices.update(indices)
