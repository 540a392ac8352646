"""Accuracy on whole images, on predicted boxes and on ground truth boxes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from heatbox.analyses.gallery import GalleryItem, draw_gallery
from heatbox.analyses.inputs import RunInputs
from heatbox.analyses.result import AnalysisResult, Chart
from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.samplers import shard_evaluation_batches
from heatbox.errors import HeatboxError
from heatbox.maps import scale_boxes
from heatbox.networks import CamNetwork, CropClassifier
from heatbox.networks.layers.linear import ClosedFormLinear
from heatbox.optim.svm import Examples, HardNegativeMiner, to_svm_labels
from heatbox.records import GroundTruth, Sample
from heatbox.utils.device import autocast, select_inference_batch_size

_MAX_TILES = 8


class _EncodedBatch(NamedTuple):
    features: list[Tensor]  # whole images, predicted crops and, optionally, ground truth crops
    boxes: Tensor
    targets: Tensor


def _get_enclosing_box(ground_truth: GroundTruth) -> list[float]:
    """Return the normalized box that encloses all objects of the image's class."""
    sample = ground_truth.sample
    boxes = scale_boxes(sample.boxes(sample.labels[0]), ground_truth.size, (1, 1))
    return [*boxes.min(0)[:2], *boxes.max(0)[2:]]


def _encode_batches(
    network: CropClassifier, samples: Sequence[Sample], has_boxes: bool
) -> Iterator[_EncodedBatch]:
    device = network.whole.weight.device
    dataset = BatchDataset(samples, network.classes, network.preprocessing)
    requests = shard_evaluation_batches(len(samples), select_inference_batch_size(device))
    for request in tqdm(requests, leave=False, disable=None):
        batch = dataset[request].to(device)
        assert batch.images is not None
        with autocast(device):
            _, whole, boxes = network.localize(batch.images)
            features = [whole, network.encode_crops(batch.images, boxes)]
            if has_boxes:
                enclosing_boxes = torch.tensor([*map(_get_enclosing_box, batch.ground_truths)])
                features.append(network.encode_crops(batch.images, enclosing_boxes))
        yield _EncodedBatch(features, boxes, batch.targets)


@torch.no_grad()
def analyze_crops(inputs: RunInputs, cost: float | None) -> AnalysisResult:
    """Fit one SVM per input type. Ground truth crops are used only if every image has a box."""
    if not isinstance(localizer := inputs.network, CamNetwork) or localizer.classes.multilabel:
        raise HeatboxError("analyze crops needs a CAM or a probe, and one label per image")
    train_samples, samples = inputs.data.annotated_train_samples, inputs.data.samples[inputs.split]
    network = CropClassifier(localizer.classes, localizer).to(localizer.classifier.weight.device)
    has_boxes = all(sample.boxes(sample.labels[0]) for sample in [*train_samples, *samples])
    svms = [network.whole, network.crop]
    if has_boxes:
        svms.append(ClosedFormLinear(*network.crop.weight.mT.shape))
    features, _, targets = zip(*_encode_batches(network, train_samples, has_boxes), strict=True)
    signs = to_svm_labels(torch.cat(targets).cpu())
    for svm, batches in zip(svms, zip(*features, strict=True), strict=True):
        miner = HardNegativeMiner(cost or inputs.svm_cost)
        miner.add(Examples(torch.cat(batches).cpu(), signs, torch.arange(len(signs))))
        svm.to(network.whole.weight.device).set_weights(*miner.fit())

    features, boxes, targets = zip(*_encode_batches(network, samples, has_boxes), strict=True)
    whole, crop, *oracle = (svm(torch.cat(f)) for svm, *f in zip(svms, *features, strict=True))
    logits = {"whole": whole, "predicted crop": crop, "both": whole + crop}
    logits |= {"true crop": oracle[0]} if oracle else {}
    labels, all_boxes = torch.cat(targets).argmax(1), torch.cat(boxes).tolist()
    is_correct = {kind: (values.argmax(1) == labels).cpu() for kind, values in logits.items()}
    top1 = {kind: float(hits.double().mean()) for kind, hits in is_correct.items()}
    before, after = is_correct["whole"], is_correct["predicted crop"]
    changed = {"mended by cropping": after & ~before, "spoilt by cropping": before & ~after}
    rows = {
        key: [
            GalleryItem(samples[n], all_boxes[n]) for n in mask.nonzero()[:_MAX_TILES, 0].tolist()
        ]
        for key, mask in changed.items()
    }
    values = {"top1": top1} | {key: int(mask.sum()) for key, mask in changed.items()}
    chart = Chart("bar", "Accuracy by input", "", "top-1", {"SVM": ([*top1], [*top1.values()])})
    table: list[Any] = [["input", "top-1"], *map(list, top1.items())]
    return AnalysisResult(values, table, [chart], draw_gallery(rows), network)
