"""A synthetic text localization dataset: photos, half of them with rendered random words."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from heatbox.data.catalog import carve
from heatbox.data.splits import group_duplicates
from heatbox.errors import HeatboxError
from heatbox.io.cache import get_or_build_path
from heatbox.io.discovery import is_input_image, walk_files
from heatbox.io.images import decode_image
from heatbox.io.readers import read_bytes
from heatbox.records import Box, Classes, Instance, Sample, Split
from heatbox.utils.hashing import compute_fingerprint

_VERSION = 1  # part of the cache key: increment it when the rendering changes
_LONG_SIDE = 384
_MIN_IMAGE_COUNT = 20
_LETTERS = "bcdfghklmnprstvwz", "aeiou"


def render_text(image: Image.Image, rng: np.random.Generator) -> Box:
    """Draw 1 to 3 lines at a random position, in a contrasting color. Return their bounding box."""

    def generate_word() -> str:
        letters = (str(rng.choice([*_LETTERS[n % 2]])) for n in range(rng.integers(4, 9)))
        return (str.upper, str.title, str.lower)[rng.integers(3)]("".join(letters))

    text = "\n".join(generate_word() for _ in range(rng.integers(1, 4)))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(max(8, min(image.size) * rng.uniform(0.08, 0.15)))
    stroke_width = int(rng.integers(2))
    x0, y0, x1, y1 = draw.textbbox((0, 0), text, font, stroke_width=stroke_width)
    x, y = (rng.random(2) * np.maximum(0, np.subtract(image.size, (x1, y1)))).round().tolist()
    box = x + x0, y + y0, min(x + x1, image.width), min(y + y1, image.height)
    is_dark = np.asarray(image.crop(box)).mean() < 128
    color = tuple((rng.integers(0, 90, 3) + 166 * is_dark).tolist())
    draw.text((x, y), text, color, font, stroke_width=stroke_width)
    return box


class RenderedTextCatalog:
    """Uses up to `count` unique photos: 20% for `test`, and 20% of the rest for `val`."""

    classes = Classes(("text",), ("text",), multilabel=True)

    def __init__(self, root: Path, count: int, seed: int = 0) -> None:
        paths = filter(is_input_image, walk_files(root))
        candidates = [Sample(path.relative_to(root).as_posix(), str(path), ()) for path in paths]
        sources = [min(group) for group in group_duplicates(candidates)]
        sources.sort(key=lambda source: compute_fingerprint(seed, source.id))
        sources = sources[: max(0, count)]
        if (count := len(sources)) < _MIN_IMAGE_COUNT:
            raise HeatboxError(f"expected {_MIN_IMAGE_COUNT} or more photos in {root}, got {count}")
        key = _VERSION, seed, [compute_fingerprint(read_bytes(source.path)) for source in sources]
        self._seed = seed
        self._directory = get_or_build_path("words", key, partial(self._generate_images, sources))

    def samples(self, split: Split, located: bool = False) -> list[Sample]:
        samples = []
        for name, box in json.loads((self._directory / "boxes.json").read_text()).items():
            instances = (Instance(0, tuple(box)),) if box and (located or split != "train") else ()
            labels = (0,) if box else ()
            samples.append(Sample(name, str(self._directory / name), labels, instances=instances))
        if split == "test":
            return carve(samples, "val", 0.2, self._seed)
        return carve(carve(samples, "train", 0.2, self._seed), split, 0.2, self._seed)

    def _generate_images(self, sources: Sequence[Sample], directory: Path) -> None:
        directory.mkdir()
        boxes = {}
        for index, source in enumerate(tqdm(sources, "Rendering text", leave=False, disable=None)):
            image, name = decode_image(source.path, _LONG_SIDE).image, f"{index:06d}.jpg"
            scale = _LONG_SIDE / max(image.size)
            width, height = (max(64, round(length * scale)) for length in image.size)
            image = image.resize((width, height))
            rng = np.random.default_rng(compute_fingerprint(self._seed, index))
            boxes[name] = render_text(image, rng) if index % 2 else None
            image.save(directory / name, quality=90)
        (directory / "boxes.json").write_text(json.dumps(boxes))
