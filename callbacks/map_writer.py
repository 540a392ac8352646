"""Saves the scored maps, with metadata for `heatbox score` and wsolevaluation."""

import shutil
from pathlib import Path

from pytorch_lightning import LightningModule, Trainer

from callbacks.evaluation import EvaluationCallback, get_module, get_output_directory
from heatbox.io.atomic import atomic_write
from heatbox.io.checksums import write_checksum
from heatbox.metrics.localization import ImageClassPrediction
from heatbox.protocol.map_files import MapEntry, write_map, write_metadata

type _IndexedEntry = tuple[int, MapEntry]  # with the sample index, to restore the split's order


class MapWriter(EvaluationCallback[_IndexedEntry]):
    """Writes RUN/SPLIT/maps, metadata and masks, replacing earlier ones only once complete."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._output_directory = get_output_directory(trainer)
        self._staging_directory = Path(trainer.default_root_dir) / ".unfinished_maps"
        if trainer.is_global_zero:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
        trainer.strategy.barrier()

    def process_batch(
        self, trainer: Trainer, predictions: list[ImageClassPrediction]
    ) -> list[_IndexedEntry]:
        entries, multilabel = [], get_module(trainer).network.classes.multilabel
        for item in predictions:
            ground_truth = item.ground_truth
            key = f"{ground_truth.sample.id}_{item.label}" if multilabel else ground_truth.sample.id
            entry = write_map(
                self._staging_directory, key, ground_truth, item.label, item.get_heatmap()
            )
            entries.append((ground_truth.sample_index, entry))
        return entries

    def write_results(self, trainer: Trainer, items: list[_IndexedEntry]) -> None:
        if items:
            write_metadata(self._staging_directory / "metadata", [e for _, e in sorted(items)])
            with atomic_write(self._output_directory) as temporary_path:
                self._staging_directory.rename(temporary_path)
            write_checksum(self._output_directory)
