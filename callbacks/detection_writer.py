"""Saves detections as PASCAL VOC result files."""

from urllib.parse import quote

from pytorch_lightning import LightningModule, Trainer

from callbacks.evaluation import EvaluationCallback, get_module, get_output_directory
from heatbox.io.atomic import atomic_write
from heatbox.io.checksums import write_checksum


def _escape_name(name: str, safe: str = "") -> str:
    """Percent-encode `name`, so that it is a single column or path component."""
    return quote(name, safe, errors="surrogateescape")


class DetectionWriter(EvaluationCallback[None]):
    """Writes RUN/SPLIT/comp4_det_SPLIT_CLASS.txt, in VOC's 1-based, inclusive coordinates."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._output_directory = get_output_directory(trainer)

    def write_results(self, trainer: Trainer, items: list[None]) -> None:
        module = get_module(trainer)
        names = module.network.classes.names
        lines: list[list[str]] = [[] for _ in names]
        for ground_truth, detections in module.evaluation.detections or []:
            key = _escape_name(ground_truth.sample.id, "/")
            for (x0, y0, x1, y1), score, label in zip(*detections, strict=True):
                lines[label].append(f"{key} {score} {x0 + 1:.2f} {y0 + 1:.2f} {x1:.2f} {y1:.2f}\n")
        with atomic_write(self._output_directory) as temporary_path:
            temporary_path.mkdir()
            for name, class_lines in zip(names, lines, strict=True):
                path = temporary_path / f"comp4_det_{module.split}_{_escape_name(name)}.txt"
                path.write_text("".join(class_lines))
        write_checksum(self._output_directory)
