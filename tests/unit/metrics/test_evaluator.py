import pytest
import torch

from callbacks import CheckpointWriter
from heatbox.errors import HeatboxError
from heatbox.metrics.evaluator import CompositeEvaluator, EvaluationResult
from heatbox.metrics.gathering import GatheringEvaluator
from heatbox.protocol.metric_names import list_default_monitors
from heatbox.records import Batch


def create_summing_evaluator(name, sample_count=3, loss=None):
    def score_split(outputs):
        return EvaluationResult({name: float(outputs @ torch.tensor([1.0, 10.0, 100.0]))}, loss)

    return GatheringEvaluator(sample_count, 1, score_split)


def update_samples(evaluator, indices, values):
    evaluator.update(torch.tensor(values), Batch(torch.empty(len(indices), 0), indices=indices))


def test_gathering_evaluator_scores_only_a_complete_split_in_order():
    evaluator = create_summing_evaluator("sum")
    update_samples(evaluator, [2], [3.0])
    assert evaluator.compute().metrics == {}
    update_samples(evaluator, [0, 1], [1.0, 2.0])
    assert evaluator.compute().metrics == {"sum": 321}
    with pytest.raises(HeatboxError, match="not finite"):
        update_samples(evaluator, [0], [torch.nan])


def test_composite_evaluator_merges_results_and_resets_all():
    losses = {"a": None, "b": 0.0, "c": 2.0}
    evaluator = CompositeEvaluator(*(create_summing_evaluator(n, 3, v) for n, v in losses.items()))
    update_samples(evaluator, [0, 1, 2], [1.0, 2.0, 3.0])
    assert evaluator.compute() == EvaluationResult(dict.fromkeys(losses, 321), loss=0.0)
    evaluator.reset()
    assert evaluator.compute() == EvaluationResult()


def test_default_monitors_match_the_option_help():
    documented = CheckpointWriter.__doc__.partition("first available of")[2].split()
    assert [word.strip(",.") for word in documented if word != "and"] == list_default_monitors()
