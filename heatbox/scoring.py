"""Evaluation of saved heatmaps from any localization method."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heatbox.maps import create_center_heatmap, scale_boxes
from heatbox.protocol.box_accuracy import HITS_SHAPE, compute_max_box_accuracies, count_hits
from heatbox.protocol.map_files import MapEntry, read_map, read_masks, read_metadata
from heatbox.protocol.pixel_ap import HISTOGRAMS_SHAPE, compute_pixel_ap, count_pixels
from heatbox.utils.process import get_cpu_count

_PREFIXES = ("", "centre_")


def score_maps(maps: Path, metadata: Path, masks: Path | None = None) -> dict[str, float]:
    """Return MaxBoxAcc, MaxBoxAccV2 and PxAP, and the same with `centre_` for the center baseline.

    `maps`, `metadata` and `masks` are directories. A metric without ground truth is omitted.
    """
    entries = read_metadata(metadata, with_masks=masks is not None)
    center = create_center_heatmap()

    def count_shard(shard: list[MapEntry]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        hits = np.zeros((len(_PREFIXES), *HITS_SHAPE), np.int64)
        histograms = np.zeros((len(_PREFIXES), *HISTOGRAMS_SHAPE), np.int64)
        for entry in shard:
            heatmaps = read_map(maps, entry.id), center
            if entry.boxes:
                boxes = scale_boxes(entry.boxes, entry.size)
                hits += [count_hits([heatmap], [boxes]) for heatmap in heatmaps]
            if masks and entry.masks:
                foreground, ignored = read_masks(masks, entry)
                histograms += [count_pixels([h], [foreground], [ignored]) for h in heatmaps]
        return hits, histograms

    thread_count = min(get_cpu_count(), 4)  # more threads would only contend for the GIL
    with ThreadPoolExecutor(thread_count) as pool:
        counts = pool.map(count_shard, (entries[n::thread_count] for n in range(thread_count)))
        hits, histograms = (np.sum(part, axis=0) for part in zip(*counts, strict=True))
    annotated_count, scores = sum(bool(entry.boxes) for entry in entries), {}
    for index, prefix in enumerate(_PREFIXES):
        values = compute_max_box_accuracies(hits[index], annotated_count)
        values["pxap"] = compute_pixel_ap(histograms[index])
        scores.update({prefix + name: v for name, v in values.items() if not math.isnan(v)})
    return scores
