"""Selective search against OpenCV's, and detection by RoI pooling against warping each region."""

import json
import subprocess
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.common import describe_hardware, measure_seconds, print_speedup, write_photo
from heatbox.analyses.proposal_recall import compute_best_ious, compute_recall_and_mabo
from heatbox.data.datasets import voc
from heatbox.inference.predictor import Predictor
from heatbox.networks import RCNNNetwork
from heatbox.proposals import SelectiveSearch
from heatbox.utils import process

# Runs in the --peer environment, because opencv-contrib would overwrite heatbox's OpenCV build.
_OPENCV_SCRIPT = """
import json, sys, time, cv2
cv2.setNumThreads(1)
boxes, start = [], time.perf_counter()
for path in sys.argv[1:]:
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.imread(path))
    search.switchToSelectiveSearchFast()
    boxes.append([[x, y, x + w, y + h] for x, y, w, h in search.process().tolist()])
print(json.dumps([time.perf_counter() - start, boxes]))
"""


def compare_proposals(python: str, paths: list[str], instances: list) -> None:
    cv2.setNumThreads(1)
    output = subprocess.check_output([python, "-c", _OPENCV_SCRIPT, *paths])
    baseline_seconds, opencv_boxes = json.loads(output)
    search, heatbox_boxes = SelectiveSearch(), []
    search(paths[0])  # loads the compiled code
    heatbox_seconds = measure_seconds(
        lambda: heatbox_boxes.extend(search(path).boxes for path in paths)
    )
    workload = f"Proposals of {len(paths)} images, one core"
    print_speedup(workload, "OpenCV's fast mode", baseline_seconds, heatbox_seconds)
    if not instances:
        return
    for name, image_boxes in (("OpenCV", opencv_boxes), ("heatbox", heatbox_boxes)):
        best_ious = compute_best_ious(zip(image_boxes, instances, strict=True), [10**6])
        recall, mabo = (100 * part[0] for part in compute_recall_and_mabo(*best_ious))
        box_count = np.mean([len(boxes) for boxes in image_boxes])
        print(f"{name}: {box_count:.0f} boxes per image, recall {recall:.1f}, MABO {mabo:.1f}")


def compare_detection(path: str, backbone: str, warped_count: int) -> None:
    def measure_prediction(**settings: object) -> tuple[float, Predictor]:
        torch.manual_seed(0)
        network = RCNNNetwork(voc.VOCCatalog.classes, backbone, pretrained=False, **settings)
        predictor = Predictor(network)
        predictor(np.zeros((40, 40, 3), np.uint8))  # the first call fuses batch norm
        return measure_seconds(lambda: predictor(path)), predictor

    heatbox_seconds, predictor = measure_prediction()
    box_count = len(predictor.network.search(path).boxes)
    search_seconds = measure_seconds(lambda: predictor.network.search(path))
    warp_seconds = measure_prediction(regions="warp", proposals=warped_count)[0] - search_seconds
    baseline_seconds = search_seconds + warp_seconds * box_count / warped_count
    note = (
        f"Warping is extrapolated from {warped_count} regions." if warped_count < box_count else ""
    )
    workload = f"One image of {box_count} regions"
    print_speedup(workload, "warping each to 224 pixels", baseline_seconds, heatbox_seconds, note)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["proposals", "detection"])
    parser.add_argument("--root", help="VOC 2007, for its test split; default: synthetic images")
    parser.add_argument("--images", type=int, default=50)
    parser.add_argument(
        "--peer", metavar="PYTHON", help="Python with opencv-contrib-python-headless"
    )
    parser.add_argument("--backbone", default="vit_small_patch14_reg4_dinov2.lvd142m")
    parser.add_argument(
        "--warped",
        dest="warped_count",
        metavar="N",
        type=int,
        default=192,
        help="regions; time is extrapolated",
    )
    options = parser.parse_args()
    if options.work == "proposals" and not options.peer:
        parser.error("--peer is required for proposals")
    print(describe_hardware())
    process.configure_allocator()
    with tempfile.TemporaryDirectory() as directory:
        if options.root:
            root = voc.get_source(2007).locate(options.root, False)
            samples = voc.VOCCatalog(root).samples("test")[: options.images]
            paths, instances = [s.path for s in samples], [s.instances for s in samples]
        else:
            paths = [
                str(write_photo(Path(directory, f"{n}.jpg"), n)) for n in range(options.images)
            ]
            instances = []
        if options.work == "proposals":
            compare_proposals(options.peer, paths, instances)
        else:
            compare_detection(paths[0], options.backbone, options.warped_count)


if __name__ == "__main__":
    main()
