"""Few-shot accuracy over episodes, with its confidence interval."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, stdev

from torch import Tensor

from heatbox.protocol.metric_names import CONFIDENCE_SUFFIX
from heatbox.records import Episode

_Z95 = 1.96


def compute_episode_scores(
    name: str, episodes: Sequence[Episode], logits: Sequence[Tensor]
) -> dict[str, float]:
    """Return the mean accuracy and its 95% half-width. Each of `logits` is (queries, ways)."""
    accuracies = [
        float((episode_logits.argmax(1).numpy() == episode.answers).mean())
        for episode, episode_logits in zip(episodes, logits, strict=True)
    ]
    scores = {name: fmean(accuracies)}
    if len(accuracies) > 1:
        scores[name + CONFIDENCE_SUFFIX] = _Z95 * stdev(accuracies) / sqrt(len(accuracies))
    return scores
