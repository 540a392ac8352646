"""Runs a predictor on image files and writes the requested outputs."""

import errno
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from heatbox.errors import HeatboxError
from heatbox.export.batches import BatchRunner, describe_long_name
from heatbox.export.formats import FORMATS, Job, Writer, write_predictions
from heatbox.export.inputs import Inputs
from heatbox.export.output_directory import open_output_directory
from heatbox.export.records import ImageRecord
from heatbox.inference.predictor import LabelLookup, Predictor
from heatbox.io.output_layout import PREDICTIONS
from heatbox.utils.escaping import escape_surrogates


class Exported(NamedTuple):
    """The outcome of `export`.

    Attributes:
        files: The list of predictions, then each format's path. Empty if every image failed.
        directories: The directory of each kind in `save` that has files.
        failures: An error for each image that failed.
        image_count: The number of images in the list of predictions.
        reused_count: The number of images whose results came from an interrupted call.
        backup: The directory to which earlier results without digests were moved, if any.
    """

    files: list[Path]
    directories: dict[str, Path]
    failures: list[HeatboxError]
    image_count: int = 0
    reused_count: int = 0
    backup: Path | None = None


def export(
    predictor: Predictor,
    images: Inputs,
    output_directory: Path,
    save: Collection[str] = ("pictures",),
    formats: Collection[str] = (),
    known: LabelLookup | None = None,
    scores: bool = True,
) -> Exported:
    """Write `predictions.json`, `formats`, and the overlays, maps and masks in `save`.

    A call continues an interrupted one that had the same arguments. If some image fails, earlier
    results are kept, and the outputs that would replace them have `.partial` in their names.

    Raises:
        HeatboxError: `output_directory` is locked or cannot be written, or has a foreign or edited
            file that would be replaced or deleted.
    """
    images.validate_output_directory(output_directory)
    writers = {PREDICTIONS: write_predictions} | dict(FORMATS[name] for name in formats)
    class_names = [escape_surrogates(name) for name in predictor.network.classes.names]
    with open_output_directory(output_directory, save, writers) as output:
        is_resumed = not output.journal.is_empty()
        reused_count = BatchRunner(predictor, images, output, save, known).run_batches()
        image_count, failures = _write_documents(
            output.journal.read_selected(),
            output.create_document_directory(),
            writers,
            class_names,
            scores,
        )
        if not image_count:
            if not is_resumed:
                output.journal.clear_records()
            return Exported([], {}, failures)
        paths = output.publish(list(writers), has_failures=bool(failures))
    directories = {kind: paths[kind] for kind in save if paths[kind].is_dir()}
    files = [paths[name] for name in writers]
    return Exported(files, directories, failures, image_count, reused_count, output.backup)


def _write_documents(
    records: Iterable[ImageRecord],
    directory: Path,
    writers: Mapping[str, Writer],
    class_names: Sequence[str],
    scores: bool,
) -> tuple[int, list[HeatboxError]]:
    """Write each of `writers` in `directory`. Return the number of images, and the failures."""
    image_count, failures = 0, []
    with ExitStack() as stack:
        adders = [
            stack.enter_context(writer(Job(directory / name, class_names, scores)))
            for name, writer in writers.items()
        ]
        for record in records:
            if record.error is not None:
                failures.append(HeatboxError(record.error))
                continue
            try:
                for add_image in reversed(adders):  # the list last, so that it has no failed image
                    add_image(record)
                image_count += 1
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                failures.append(HeatboxError(describe_long_name(record.entry["image"])))
    return image_count, failures
