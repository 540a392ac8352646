"""Synthetic handwritten characters: Bezier strokes, randomly perturbed for each writer."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from heatbox.data.class_splits import FewShotCatalog, LabeledSamples
from heatbox.io.cache import get_or_build_path
from heatbox.records import Classes, Sample, Split
from heatbox.utils.hashing import compute_fingerprint

_VERSION = 1  # part of the cache key: increment it when the rendering changes
_IMAGE_SIZE = 64
_T = np.linspace(0, 1, 12)[:, None]
_BEZIER_BASIS = np.hstack([(1 - _T) ** 2, 2 * _T * (1 - _T), _T**2])


def draw_glyph(character: object, writer: int) -> Image.Image:
    character_rng = np.random.default_rng(compute_fingerprint(character))
    writer_rng = np.random.default_rng(compute_fingerprint(character, writer))
    strokes = character_rng.uniform(-1, 1, (character_rng.integers(2, 5), 3, 2))
    strokes = strokes + writer_rng.normal(0, 0.14, strokes.shape)
    strokes = strokes @ writer_rng.normal(np.eye(2), 0.1)
    strokes = strokes * _IMAGE_SIZE * writer_rng.uniform(0.22, 0.36) + _IMAGE_SIZE / 2
    strokes += writer_rng.normal(0, 3, 2)
    image = Image.new("1", (_IMAGE_SIZE, _IMAGE_SIZE), 1)
    for stroke in strokes:
        ImageDraw.Draw(image).line((_BEZIER_BASIS @ stroke).ravel().tolist(), 0, 2, "curve")
    return image


def open_glyphs(counts: dict[Split, int], writer_count: int, seed: int) -> FewShotCatalog:
    """Generate `counts[split]` characters per split, as files in the cache."""
    ids = tuple(f"{split}_{index:04d}" for split in counts for index in range(counts[split]))

    def generate_images(directory: Path) -> None:
        for key in ids:
            (directory / key).mkdir(parents=True)
            for writer in range(writer_count):
                draw_glyph((seed, key), writer).save(directory / key / f"{writer:02d}.png")

    directory = get_or_build_path("glyphs", (_VERSION, ids, writer_count, seed), generate_images)
    samples = [
        Sample(name, str(directory / name), (label,))
        for label, key in enumerate(ids)
        for name in (f"{key}/{writer:02d}.png" for writer in range(writer_count))
    ]
    class_split = {s: {label for label, key in enumerate(ids) if key.startswith(s)} for s in counts}
    return FewShotCatalog(LabeledSamples(Classes(ids, ids), {"train": samples}), class_split)
