"""MaxBoxAcc and V2 from .npy files on one core, against one contour search per threshold."""

import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

from benchmarks.common import describe_hardware, measure_seconds, print_speedup
from heatbox.maps import Heatmap, scale_boxes
from heatbox.metrics import BoxAccuracy
from heatbox.protocol.map_files import MapEntry, read_map, read_metadata, write_metadata
from heatbox.scoring import score_maps
from heatbox.utils import process


def count_baseline_hits(directory: Path) -> np.ndarray:
    """Run wsolevaluation's method, optimized so that V1 and V2 use the same contour search."""
    hits = np.zeros((4, 1000), np.int64)
    for entry in read_metadata(directory / "metadata", with_masks=False):
        levels = (np.load(directory / "maps" / f"{entry.id}.npy") * 255).astype(np.uint8)
        rectangles, starts, largest = [], [], []
        for threshold in (np.arange(0, 1, 0.001) * levels.max()).astype(int).tolist():
            binary = cv2.threshold(levels, threshold, 255, cv2.THRESH_BINARY)[1]
            contours = cv2.findContours(binary, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)[0]
            areas = [cv2.contourArea(c) for c in contours] if len(contours) > 1 else [0]
            starts.append(len(rectangles))
            largest.append(len(rectangles) + areas.index(max(areas)))
            rectangles += [cv2.boundingRect(c) for c in contours] or [(0, 0, 0, 0)]
        boxes = np.array(rectangles)[:, None]
        low, high = boxes[..., :2], np.minimum(boxes[..., :2] + boxes[..., 2:], 223)
        ground_truth = scale_boxes(entry.boxes, entry.size).astype(int)
        true_low, true_high = ground_truth[:, :2], ground_truth[:, 2:]
        intersection = (np.minimum(high, true_high) - np.maximum(low, true_low) + 1).clip(0).prod(2)
        area_sum = (high - low + 1).prod(2) + (true_high - true_low + 1).prod(1)
        ious = (intersection / (area_sum - intersection)).max(1)
        hits[0] += ious[largest] >= 0.5
        hits[1:] += np.maximum.reduceat(ious, starts) >= np.array([[0.3], [0.5], [0.7]])
    return hits


def count_heatbox_hits(directory: Path) -> np.ndarray:
    metric = BoxAccuracy()
    for entry in read_metadata(directory / "metadata", with_masks=False):
        metric.update(
            [read_map(directory / "maps", entry.id)], [scale_boxes(entry.boxes, entry.size)]
        )
    return metric.hits[:4].numpy()


def generate_maps(directory: Path, count: int, size: int) -> None:
    """Write blobs over noise, upsampled from `size` pixels as a network's maps are."""
    (directory / "maps").mkdir()
    rng, entries = np.random.default_rng(size), []
    y, x = (np.indices((size, size)) + 0.5) / size
    for index in range(count):
        center, half_size = rng.uniform(0.3, 0.7, 2), rng.uniform(0.1, 0.3, 2)
        blob = np.exp(
            -(((x - center[0]) / half_size[0]) ** 2) - ((y - center[1]) / half_size[1]) ** 2
        )
        raw = blob + rng.normal(0, 0.05, blob.shape)
        np.save(directory / "maps" / f"{index}.npy", Heatmap.from_raw(raw).scores)
        box = (np.array([*(center - half_size), *(center + half_size)]) * 500).astype(int).tolist()
        entries.append(MapEntry(str(index), 0, (500, 500), [box], []))
    write_metadata(directory / "metadata", entries)


def compare_scoring(directory: Path, name: str) -> None:
    baseline_hits = []
    heatbox_hits = count_heatbox_hits(directory)  # also compiles, and warms the page cache for both
    baseline_seconds = measure_seconds(lambda: baseline_hits.append(count_baseline_hits(directory)))
    if not np.array_equal(heatbox_hits, baseline_hits[0]):
        raise SystemExit(f"{name}: heatbox's hit counts differ from the baseline's")
    process.configure_allocator()
    api_seconds = measure_seconds(lambda: score_maps(directory / "maps", directory / "metadata"))
    print_speedup(
        name, "contour loop", baseline_seconds, api_seconds, "All 4,000 counts are equal."
    )
    command = [sys.executable, "-m", "heatbox_cli", "score"]
    command += [f"--{part}={directory / part}" for part in ("maps", "metadata")]
    cli_seconds = measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    print_speedup(
        name, "contour loop", baseline_seconds, cli_seconds, "The command, including startup."
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--maps", type=int, default=300, help="synthetic maps per size")
    parser.add_argument("--saved", type=Path, help="use RUN/test from `test --save maps` instead")
    options = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    print(describe_hardware())
    if options.saved:
        return compare_scoring(options.saved, str(options.saved))
    for size in (7, 14, 56):
        with TemporaryDirectory() as directory:
            generate_maps(Path(directory), options.maps, size)
            compare_scoring(Path(directory), f"{options.maps} maps from {size}x{size}")


if __name__ == "__main__":
    main()
