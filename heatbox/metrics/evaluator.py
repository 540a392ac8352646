"""The types that connect a module's evaluation loop, its metrics and the callbacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from heatbox.errors import HeatboxError
from heatbox.interfaces import ImageData
from heatbox.maps import BoxRule
from heatbox.protocol.voc_ap import PrecisionRecallCurves
from heatbox.records import Classes, Comparison, Split

if TYPE_CHECKING:
    from heatbox.metrics.detection import ImageDetections


@dataclass(frozen=True)
class EvaluationResult:
    """The result of one pass over a split. A field that does not apply is None or empty."""

    metrics: dict[str, float] = field(default_factory=dict)  # names have no split prefix
    loss: float | None = None
    selected_rule: BoxRule | None = None
    selected_class_threshold: float | None = None
    threshold_curves: Mapping[str, Tensor] | None = None  # accuracy at each of `maps.THRESHOLDS`
    precision_recall: PrecisionRecallCurves | None = None
    detections: Sequence[ImageDetections] | None = None  # in split order
    comparisons: Sequence[Comparison] | None = None

    def merge(self, other: EvaluationResult) -> EvaluationResult:
        """Return the metrics of both results. For any other field that both set, `self` wins."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return replace(replace(other, **fields), metrics=self.metrics | other.metrics)


class Evaluator[Output](Protocol):
    """Accumulates a module's outputs. Every rank calls `update` at least once, then `compute`."""

    def reset(self) -> None: ...
    def update(self, output: Output, batch: Any) -> None: ...
    def compute(self) -> EvaluationResult: ...


class CompositeEvaluator[Output]:
    """Passes each output to all `evaluators`, and merges their results in order."""

    def __init__(self, *evaluators: Evaluator[Output]) -> None:
        self.evaluators = evaluators

    def reset(self) -> None:
        for evaluator in self.evaluators:
            evaluator.reset()

    def update(self, output: Output, batch: Any) -> None:
        for evaluator in self.evaluators:
            evaluator.update(output, batch)

    def compute(self) -> EvaluationResult:
        result = EvaluationResult()
        for evaluator in self.evaluators:
            result = result.merge(evaluator.compute())
        return result


class EvaluatedNetwork(Protocol):
    classes: Classes
    rule: BoxRule


class EvaluatedModule(Protocol):
    """What callbacks read of a LightningModule. A mask generator has no classes or images."""

    network: EvaluatedNetwork
    data: ImageData
    split: Split
    evaluation: EvaluationResult
    results: dict[str, float]
    is_selecting_threshold: bool


def validate_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise HeatboxError("the network's output is not finite: its weights have diverged")
