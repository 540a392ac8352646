"""The digests in `run.json` that identify a run's data. Their values must never change."""

from collections import namedtuple
from collections.abc import Iterable, Sequence
from itertools import chain

from heatbox.data.loading.sample_index import SampleIndex
from heatbox.io.cache import Keys
from heatbox.io.readers import read_bytes
from heatbox.records import Classes, Sample
from heatbox.utils.hashing import compute_fingerprint, serialize_parts

# Its repr is hashed, so these names are fixed.
_Instance = namedtuple("Instance", ["label", "box", "difficult", "crowd"])  # type: ignore[name-match]


def compute_data_id(classes: Classes, train: SampleIndex, val: SampleIndex) -> int:
    """Hash the class ids, each sample's id and labels, and up to eight images."""
    labels = (
        serialize_parts(zip(s.list_ids(), s.list_labels(), strict=True)) for s in (train, val)
    )
    step = (len(train) + len(val)) // 8 + 1
    samples = train[::step] + val[-len(train) % step :: step]
    return compute_fingerprint(classes.ids, *labels, *(read_bytes(s.path) for s in samples))


def compute_content_id(digests: Iterable[Keys], train: SampleIndex, val: SampleIndex) -> int:
    """Hash every image, the validation ground truth, and any questions."""
    parts: list[object] = [split_digests.data for split_digests in digests]
    for sample in val:
        boxes = [
            (*map(float, box), int(n), *map(bool, flags)) for n, box, *flags in sample.instances
        ]
        parts += [boxes, read_bytes(sample.mask) if sample.mask else None]
    if any(sample.question for sample in train[:1]):
        parts += [tuple(sample.question or ()) for sample in chain(train, val)]
    return compute_fingerprint(*parts)


def compute_boxes_id(samples: Sequence[Sample]) -> int:
    return compute_fingerprint(*(tuple(map(_Instance._make, s.instances)) for s in samples))
