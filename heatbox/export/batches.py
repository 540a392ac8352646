"""Runs a predictor on the batches of images that the journal does not have yet."""

import errno
import io
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

import numpy as np
import PIL
import timm
import torch
from PIL import Image
from tqdm import tqdm

from heatbox.checkpoint.serialization import serialize_network
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.export.inputs import Inputs
from heatbox.export.output_directory import OutputDirectory
from heatbox.export.records import BoxRecord, ImageRecord
from heatbox.inference.predictor import ImageResult, LabelLookup, Predictor
from heatbox.io.checksums import compute_digest, hash_file
from heatbox.io.image_files import validate_image_file
from heatbox.io.images import ImageSource, decode_image
from heatbox.utils import process
from heatbox.utils.device import select_dtype, select_inference_batch_size
from heatbox.utils.hashing import compute_fingerprint, get_tensor_bytes

_RECORD_VERSION = 1  # increment it when the same inputs would produce different records or files


class BatchRunner:
    """Fills the journal of `output` with a record of each of `images`.

    A result is reused only with its whole batch. Floating-point kernels vary with the batch size,
    so regrouping the remaining images could change the last digits of their scores.
    """

    def __init__(
        self,
        predictor: Predictor,
        images: Inputs,
        output: OutputDirectory,
        save: Collection[str],
        known: LabelLookup | None,
    ) -> None:
        self._predictor, self._images, self._output = predictor, images, output
        self._save, self._known = save, known
        self._settings_hash = _hash_settings(predictor, save)

    def run_batches(self) -> int:
        """Return the number of images whose results were reused."""
        journal, reused_count = self._output.journal, 0
        batch_size = select_inference_batch_size(self._predictor.device)
        pending: deque[tuple[str, Sequence[Path]]] = deque()

        def select_pending_images() -> Iterator[Path]:
            nonlocal reused_count
            for paths in batched(self._images, batch_size, strict=False):
                states = pool.map(self._describe_image, paths)
                journal.select_batch(
                    key := f"{compute_fingerprint(self._settings_hash, *states):x}"
                )
                records = journal.read_batch(key)
                if records and all(map(self._restore_image, paths, records, strict=True)):
                    reused_count += len(paths)
                    progress.update(len(paths))
                else:
                    pending.append((key, paths))
                    yield from paths

        with (
            ThreadPoolExecutor(process.get_cpu_count()) as pool,
            tqdm(total=self._images.count, unit="image", disable=None) as progress,
        ):
            records: list[ImageRecord] = []
            for result in self._predictor.stream(select_pending_images(), self._get_labels):
                key, paths = pending[0]
                records.append(self._stage_image(paths[len(records)], result))
                progress.update()
                if len(records) == len(paths):
                    self._output.commit_batch(key, records)
                    pending.popleft()
                    records = []
        return reused_count

    def _get_labels(self, path: ImageSource) -> Sequence[int] | None:
        """Return an image's known labels. Raise `HeatboxError` if it must not be decoded."""
        assert isinstance(path, Path)
        validate_image_file(path)
        return self._known(path) if self._known else None

    def _describe_image(self, path: Path) -> tuple[object, ...]:
        """Return everything about an image that its record depends on."""
        names = str(path), self._images.name(path)
        try:
            with wrap_read_errors(path):
                return *names, self._get_labels(path), hash_file(path)
        except HeatboxError as error:
            return *names, str(error)

    def _restore_image(self, path: Path, record: ImageRecord) -> bool:
        """Return whether a logged record is still valid. A failure must still occur."""
        if record.error is None:
            return self._output.restore_files(record.files)
        try:
            self._get_labels(path)
            decode_image(path, self._predictor.network.preprocessing.min_decode_size)
        except HeatboxError as error:
            return str(error) == record.error
        return False

    def _stage_image(self, path: Path, result: ImageResult | HeatboxError) -> ImageRecord:
        name = self._images.name(path)
        if isinstance(result, HeatboxError):
            return ImageRecord.from_error(name, result)
        try:
            files = self._write_image_outputs(name, result)
        except HeatboxError as error:  # drawing decodes the file again
            return ImageRecord.from_error(name, error)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return ImageRecord.from_error(name, describe_long_name(path))
        boxes = [BoxRecord(boxed.index, boxed.score, boxed.box) for boxed in result.boxed]
        return ImageRecord(name, result.as_dict(), boxes, files)

    def _write_image_outputs(self, name: str, result: ImageResult) -> dict[str, str]:
        """Stage an image's overlays, maps and masks, and return their digests by name."""
        # Pillow and NumPy write to a file descriptor directly, and can miss a short write.
        buffers: defaultdict[str, io.BytesIO] = defaultdict(io.BytesIO)
        if "pictures" in self._save:
            result.picture().save(buffers[f"pictures/{name}.overlay.jpg"], "JPEG", quality=90)
        for index, found in enumerate(result.found):
            if "maps" in self._save:
                scores = found.heatmap.scores.astype(np.float32)
                np.save(buffers[f"maps/{name}.{index}.npy"], scores)
            if "masks" in self._save:
                mask = Image.fromarray(result.mask(index) * np.uint8(255))
                mask.save(buffers[f"masks/{name}.{index}.mask.png"], "PNG")
        digests = {}
        for output_name, buffer in buffers.items():
            path = self._output.get_staging_path(output_name)
            path.write_bytes(buffer.getbuffer())
            digests[output_name] = compute_digest(path)
        return digests


def describe_long_name(image: object) -> str:
    return f"{image}: its name is too long for the output files' suffixes"


def _hash_settings(predictor: Predictor, save: Collection[str]) -> int:
    """Hash everything except the images that a record depends on."""
    network, device = predictor.network, predictor.device
    tensors = chain(network.parameters(), network.buffers())  # buffers include the support classes
    return compute_fingerprint(
        serialize_network(network),
        [compute_fingerprint(get_tensor_bytes(tensor)) for tensor in tensors],
        (predictor.top, predictor.tight_loose, predictor.min_score, predictor.question),
        (predictor.rule, predictor.rule is network.rule),
        sorted(save),
        (device.type, select_dtype(device)),
        (_RECORD_VERSION, torch.__version__, timm.__version__, PIL.__version__),
    )
