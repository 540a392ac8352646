import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from datamodules import Captions
from heatbox import HeatboxError
from heatbox.data.datasets.vqa_catalog import compute_vqa_accuracy
from tests.helpers import fakes

CAPTIONS = {
    "a.jpg": ["A RED bus, parked.", "Some street"],
    "b.jpg": ["A bus that is red"],
    "c.jpg": ["Business, covered in snow"],
    "d.jpg": ["Snow on a red-bus stop"],
    "e.jpg": ["A field"],
}
ROWS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]
CAPTION_FILES = {
    "quoted.csv": ["image,caption", *(f'{name},"{text}"' for name, text in ROWS)],
    "captions.txt": ["Image,Caption", *(f"{name},{text}" for name, text in ROWS)],
    "titled.csv": ["My photos", "", "id;Text;file", *(f"7;{text};{name}\r" for name, text in ROWS)],
    "Flickr8k.token.txt": [f"{name}#0\t{text}" for name, text in ROWS],
    "results.csv": ["image_name| comment_number| comment", *(f"{n}| 0| {t}" for n, t in ROWS)],
    "bare.tsv": [f"{name}\t{text}" for name, text in ROWS],
    "captions.json": [
        json.dumps(
            {
                "images": [{"id": name, "file_name": name} for name in CAPTIONS],
                "annotations": [{"image_id": name, "caption": text} for name, text in ROWS],
            }
        )
    ],
}


@pytest.mark.parametrize("file_name", CAPTION_FILES)
def test_captions_yield_positive_negative_and_ignored_labels(file_name, tmp_path):
    for seed, name in enumerate(CAPTIONS):
        fakes.write_random_image(tmp_path / "images" / name, seed=seed)
    fakes.write_lines(tmp_path / file_name, *CAPTION_FILES[file_name])
    fakes.write_random_image(tmp_path / "images/uncaptioned.jpg", seed=9)
    fakes.write_lines(tmp_path / "sizes.csv", "uncaptioned.jpg,60,40", "a.jpg,60,40")
    train_only = {"root": str(tmp_path), "val_fraction": 0, "test_fraction": 0}
    data = Captions(["Red Bus", "snow"], fewest=2, **train_only)
    assert data.classes.names == ("red bus", "snow")
    labels = {Path(s.id).stem: (s.labels, s.ignored_labels) for s in data.read_split("train")}
    assert labels == {
        "a": ((0,), ()),
        "b": ((), (0,)),
        "c": ((1,), ()),
        "d": ((0, 1), ()),
        "e": ((), ()),
    }
    with pytest.raises(
        HeatboxError, match=r"of 5 .* 0 have the phrase 'blue bus', 3 only .* 2 none"
    ):
        Captions(["blue bus"], fewest=2, **train_only).setup("fit")


def test_caption_splits_follow_lists_and_are_independent_of_phrase(tmp_path):
    for n in range(40):
        fakes.write_random_image(tmp_path / f"{n}.jpg", seed=n)
    rows = [f"{n}.jpg,A {('cat', 'dog', 'cow')[n % 3]} {'sleeps' * (n < 9)},me" for n in range(40)]
    table = fakes.write_lines(tmp_path / "captions.csv", "image,caption,author", *rows)
    fakes.write_lines(tmp_path / "test.txt", *(f"{n}.jpg" for n in range(9)))
    cat, dog = (Captions(phrase, fewest=3, root=str(tmp_path)) for phrase in ("cat", "dog"))
    assert [s.id for s in cat.read_split("test")] == [f"{n}.jpg" for n in range(9)]
    assert [s.id for s in cat.read_split("train")] == [s.id for s in dog.read_split("train")]
    with pytest.raises(HeatboxError, match=r"the training split: .* 0 have the phrase 'sleeps'"):
        Captions("sleeps", fewest=3, root=str(tmp_path)).setup("fit")
    for row, expected in (
        ("0.jpg,At dusk, a cat,me", "in quotes"),
        ('0.jpg,"A cat,me', "never closed"),
    ):
        fakes.write_lines(table, "image,caption,author", *rows[20:], row, *rows[1:20])
        with pytest.raises(HeatboxError, match=expected):
            Captions("cat", fewest=3, root=str(tmp_path)).setup("fit")


@pytest.mark.parametrize("match_count", range(11))
def test_vqa_accuracy_matches_leave_one_out_definition(match_count):
    matches = [n < match_count for n in range(10)]
    expected = np.mean([min(1, sum(subset) / 3) for subset in combinations(matches, 9)])
    assert compute_vqa_accuracy(match_count, 10) == pytest.approx(expected)
