"""`heatbox predict`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import heatbox
from heatbox.errors import HeatboxError
from heatbox.io.output_layout import IMAGE_OUTPUTS
from heatbox.utils.escaping import escape_surrogates
from heatbox_cli import startup

if TYPE_CHECKING:
    from heatbox.export import Exported

_OUTPUTS = tuple(IMAGE_OUTPUTS)
_FORMATS = ("coco", "voc", "yolo")


def predict(arguments: list[str]) -> None:
    parser = ArgumentParser("heatbox predict", description="Predict classes and bounding boxes.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, a checkpoint or a timm name")
    add("paths", metavar="PATH", nargs="+", type=Path, help="images or directories")
    add("--out", required=True, type=Path, metavar="DIR")
    outputs = ",".join(_OUTPUTS)
    add("--save", default="pictures", help=f"any of {outputs}, or none (default: pictures)")
    add("--format", default="", help=f"also write any of {','.join(_FORMATS)}")
    add("--no_scores", action="store_true", help="omit scores from --format files")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--top", type=int, metavar="K", help="localize the top K classes")
    add_exclusive("--tight_loose", action="store_true", help="the CAM paper's five boxes")
    add_exclusive("--label", metavar="NAME", help="localize this class in every image")
    add_exclusive(
        "--labels_from",
        metavar="SOURCE",
        help="localize the known classes: 'folders', or CSV, COCO, VOC or YOLO annotations",
    )
    add(
        "--threshold",
        help="'paper', or in [0, 1]: a fraction of the heatmap's range, or a detector's min score",
    )
    add("--min_score", type=float, metavar="P", help="drop objects that score below P, in [0, 1]")
    add("--support", type=Path, metavar="DIR", help="few-shot: a subdirectory of images per class")
    add("--attributes", type=Path, metavar="CSV", help="zero-shot: a row of attributes per class")
    add("--question", metavar="TEXT", help="VQA: the question for each image")
    options = parser.parse_intermixed_args(arguments)
    save = _parse_list(parser, "--save", options.save, _OUTPUTS)
    formats = _parse_list(parser, "--format", options.format, _FORMATS)
    if options.top is not None and options.top < 1:
        parser.error(f"--top must be at least 1, got {options.top}")
    if options.min_score is not None and not 0 <= options.min_score <= 1:
        parser.error(f"--min_score must be in [0, 1], got {options.min_score}")

    with startup.freeze_gc():
        from heatbox.export import Inputs, export
        from heatbox.maps import BoxRule
        from heatbox.utils.process import configure_allocator

    configure_allocator()
    rule = None if options.threshold is None else BoxRule.parse(options.threshold)
    images = Inputs(options.paths)
    predictor = heatbox.load(
        options.model,
        support=options.support,
        attributes=options.attributes,
        question=options.question,
    )
    needs_localization = formats or {*save} - {"pictures"} or rule or options.tight_loose
    if needs_localization and not predictor.network.locates:
        raise HeatboxError(f"{options.model} only classifies: it has no boxes, maps or masks")
    needs_maps = {*save} - {"pictures"} or options.tight_loose or options.threshold == "paper"
    if needs_maps and predictor.network.search:
        raise HeatboxError(f"{options.model} is a detector: it has boxes, but no maps or masks")
    if (rule or options.tight_loose) and not predictor.network.has_threshold:
        raise HeatboxError(f"{options.model} predicts shapes, which have no threshold")
    predictor.top, predictor.tight_loose = options.top, options.tight_loose
    predictor.min_score = options.min_score
    predictor.rule = rule or predictor.rule
    known_labels, classes = None, predictor.network.classes
    if options.label is not None:
        known_labels = predictor.create_constant_lookup(options.label)
    elif options.labels_from:
        from heatbox.inference.known_labels import get_annotation_labels, get_directory_labels

        if options.labels_from == "folders":
            known_labels = get_directory_labels(classes, images.directory)
        else:
            known_labels = get_annotation_labels(
                classes, images.directory, Path(options.labels_from)
            )
    include_scores = not options.no_scores
    exported = export(predictor, images, options.out, save, formats, known_labels, include_scores)
    _print_summary(exported)
    if failures := exported.failures:
        total = exported.image_count + len(failures)
        lines = [f"{len(failures)} of {total} image(s) failed:", *map(str, failures)]
        raise HeatboxError(escape_surrogates("\n".join(lines)))


def _print_summary(exported: Exported) -> None:
    lines = []
    if exported.reused_count:
        lines.append(f"Reused {exported.reused_count} result(s) of an interrupted command.")
    if exported.files:
        lines.append(f"{exported.image_count} image(s): {', '.join(map(str, exported.files))}")
    lines += [f"{kind.capitalize()}: {path}" for kind, path in exported.directories.items()]
    if exported.backup:
        lines.append(f"Moved earlier results, which had no checksums, to {exported.backup}")
    for line in lines:
        print(escape_surrogates(line))


def _parse_list(
    parser: ArgumentParser, option: str, text: str, choices: Sequence[str]
) -> list[str]:
    names = {name.strip().lower() for name in text.split(",")} - {"", "none"}
    if unknown := names - set(choices):
        parser.error(f"{option} must be {', '.join(choices)} or none, got {unknown.pop()}")
    return sorted(names)
