"""Whether the same classes are difficult for different models."""

import torch

from heatbox.analyses.inputs import ModelInputs, compute_correlation
from heatbox.analyses.result import AnalysisResult, Chart
from heatbox.errors import HeatboxError


def analyze_errors(inputs: ModelInputs, top_k: int) -> AnalysisResult:
    """Correlate the first model's per-class top-k accuracy with that of each other model."""
    models, images, _ = inputs
    if len(models) < 2:
        raise HeatboxError(f"analyze errors needs 2 models or more, got {len(models)}")
    if not 0 < top_k < len(images.classes):
        raise HeatboxError(f"--top must be in [1, {len(images.classes) - 1}], got {top_k}")
    labels, present_labels = images.labels, images.labels.unique()
    accuracy, means = {}, {}
    for model in models:
        batches = images.with_preprocessing_of(model).iterate_batches()
        top = torch.cat([model.compute_logits(pixels).topk(top_k).indices for pixels in batches])
        hits = (top == labels[:, None]).any(1).double()
        accuracy[model.name] = (labels.bincount(hits) / labels.bincount())[present_labels].tolist()
        means[model.name] = float(hits.mean())
    first, *others = accuracy
    correlations = {name: compute_correlation(accuracy[first], accuracy[name]) for name in accuracy}
    series = {name: (accuracy[first], accuracy[name]) for name in others}
    rows = ([name, mean, correlations[name]] for name, mean in means.items())
    return AnalysisResult(
        {
            "top": top_k,
            "classes": [images.classes.names[label] for label in present_labels],
            "accuracy": accuracy,
            "correlation_with_first": correlations,
        },
        [["model", f"top-{top_k}", "correlation with the first"], *rows],
        [Chart("scatter", f"Top-{top_k} accuracy of each class", first, "other model", series)],
    )
