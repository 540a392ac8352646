"""Synthetic scenes: textured objects of random position and size on a cluttered background."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import trange

from heatbox.errors import HeatboxError
from heatbox.io.cache import get_or_build_path
from heatbox.io.images import Pixels
from heatbox.records import Classes, Instance, Sample, Split
from heatbox.utils.hashing import compute_fingerprint

_VERSION = 1  # part of the cache key: increment it when the rendering changes
SIZE = (160, 128)
MAX_OBJECTS = 3

Grid = NDArray[np.float64]
Mask = NDArray[np.bool_]
# Coordinates are in periods. Only the texture determines the class: color and shape are random.
_TEXTURES: dict[str, Callable[[Grid, Grid], Mask]] = {
    "bars": lambda u, v: u % 1 < 0.5,
    "stripes": lambda u, v: v % 1 < 0.5,
    "checks": lambda u, v: (u * 0.75 % 1 < 0.5) ^ (v * 0.75 % 1 < 0.5),
    "dots": lambda u, v: np.hypot(u % 1 - 0.5, v % 1 - 0.5) < 0.28,
    "lattice": lambda u, v: ((u + v) * 0.7 % 1 < 0.25) | ((u - v) * 0.7 % 1 < 0.25),
    "zigzag": lambda u, v: (v + abs(u * 0.75 % 1 - 0.5) * 1.4) % 1 < 0.5,
}


def _draw_background(rng: np.random.Generator) -> Pixels:
    coarse = rng.integers(50, 206, (3, 4, 3)).astype(np.uint8)
    image = np.asarray(cv2.resize(coarse, SIZE, interpolation=cv2.INTER_CUBIC), np.uint8)
    for _ in range(12):
        color, start = rng.integers(0, 256, 3).tolist(), rng.integers(0, SIZE).tolist()
        if rng.random() < 0.5:
            axes = rng.integers(4, 26, 2).tolist()
            cv2.ellipse(image, start, axes, rng.uniform(0, 180), 0, 360, color, -1, cv2.LINE_AA)
        else:
            end = rng.integers(0, SIZE).tolist()
            cv2.line(image, start, end, color, int(rng.integers(1, 4)), cv2.LINE_AA)
    return image


def _sample_object_mask(rng: np.random.Generator, x: Grid, y: Grid, max_extent: float) -> Mask:
    """Return the mask of a random superellipse inside the image."""
    radii = rng.uniform(0.24, max_extent) * rng.uniform(0.85, 1.15, 2) * SIZE / 2
    center, power = rng.uniform(radii, SIZE - radii), rng.uniform(2, 5)
    dx, dy = abs((x - center[0]) / radii[0]), abs((y - center[1]) / radii[1])
    return np.asarray(dx**power + dy**power <= 1)


def draw_scene(rng: np.random.Generator, labels: list[int]) -> tuple[Pixels, Pixels]:
    """Return an (H, W, 3) image and its (H, W) mask of label + 1, omitting objects that overlap."""
    image, mask = _draw_background(rng), np.zeros(SIZE[::-1], np.uint8)
    y, x = np.indices(mask.shape) + 0.5
    max_extent = 0.56 if len(labels) == 1 else 0.42
    for label in labels:
        candidates = (_sample_object_mask(rng, x, y, max_extent) for _ in range(20))
        object_mask = next((region for region in candidates if not mask[region].any()), None)
        if object_mask is not None:
            period, (shift_x, shift_y) = rng.uniform(8, 11), rng.random(2)
            texture = list(_TEXTURES.values())[label](x / period + shift_x, y / period + shift_y)
            dark, light = rng.integers(0, 100, 3), rng.integers(156, 256, 3)
            image[object_mask] = np.where(texture[object_mask, None], dark, light)
            mask[object_mask] = label + 1
    return image, mask


class ScenesCatalog:
    """Scenes, generated as files in the cache. They are multi-label if `max_objects` > 1."""

    def __init__(self, counts: dict[Split, int], max_objects: int = 1, seed: int = 0) -> None:
        if not 1 <= max_objects <= MAX_OBJECTS:
            raise HeatboxError(f"max_objects must be in [1, {MAX_OBJECTS}], got {max_objects}")
        self.counts, self.max_objects, self.seed = counts, max_objects, seed
        self.classes = Classes(tuple(_TEXTURES), tuple(_TEXTURES), multilabel=max_objects > 1)

    def samples(self, split: Split, located: bool = False) -> list[Sample]:
        key = (_VERSION, split, self.counts[split], self.max_objects, self.seed)
        directory = get_or_build_path("scenes", key, partial(self._generate_images, split))
        samples = []
        for name, objects in json.loads((directory / "objects.json").read_text()).items():
            labels = tuple(sorted(label for label, _ in objects))
            sample = Sample(name, str(directory / f"{name}.png"), labels, size=SIZE)
            if located or split != "train":
                instances = tuple(Instance(label, tuple(box)) for label, box in objects)
                mask = str(directory / "masks" / f"{name}.png")
                sample = sample._replace(instances=instances, mask=mask)
            samples.append(sample)
        return samples

    def _generate_images(self, split: Split, directory: Path) -> None:
        (directory / "masks").mkdir(parents=True)
        objects: dict[str, list[tuple[int, list[int]]]] = {}
        description = f"Generating {split} scenes"
        for index in trange(self.counts[split], desc=description, leave=False, disable=None):
            rng = np.random.default_rng(compute_fingerprint(self.seed, split, index))
            first = index % len(_TEXTURES)
            others = rng.permutation(len(_TEXTURES)).tolist()
            others.remove(first)
            labels = [first, *others[: rng.integers(self.max_objects)]]
            image, mask = draw_scene(rng, labels)
            name = f"{split}_{index:05d}"
            Image.fromarray(image).save(directory / f"{name}.png", compress_level=1)
            Image.fromarray(mask).save(directory / "masks" / f"{name}.png")
            boxes = [(label, Image.fromarray(mask == label + 1).getbbox()) for label in labels]
            objects[name] = [(label, list(box)) for label, box in boxes if box]
        (directory / "objects.json").write_text(json.dumps(objects))
