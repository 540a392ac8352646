"""Benchmark and synthetic dataset catalogs."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heatbox import HeatboxError
from heatbox.data.catalog import carve
from heatbox.data.datasets.cub import CUBCatalog
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.datasets.imagenet import ImageNetCatalog
from heatbox.data.datasets.voc import NAMES, VOCCatalog
from heatbox.data.synthetic.scenes import ScenesCatalog
from heatbox.io.images import read_single_channel
from heatbox.records import Instance, Sample
from tests.helpers import fakes
from tests.helpers.commands import SHARED_DIRECTORY, requires_shared_data

CAT, DOG, PERSON = map(NAMES.index, ("cat", "dog", "person"))


@given(st.lists(st.integers(0, 5), max_size=80), st.floats(0, 0.5), st.randoms())
def test_carve_is_a_stratified_order_independent_partition(labels, fraction, rng):
    samples = [Sample(str(n), "", (label,)) for n, label in enumerate(labels)]
    train, val = (carve(samples, split, fraction, 3) for split in ("train", "val"))
    assert sorted(train + val) == sorted(samples)
    assert {sample.labels for sample in train} == {sample.labels for sample in samples}
    val_counts = Counter(sample.labels[0] for sample in val)
    assert all(abs(val_counts[c] - fraction * n) <= 2 for c, n in Counter(labels).items() if n > 3)
    rng.shuffle(samples)
    assert set(carve(samples, "val", fraction, 3)) == set(val)


def test_cub_reads_classes_splits_and_boxes(tmp_path):
    cub = CUBCatalog(fakes.write_cub(tmp_path))
    train, val, test = map(cub.samples, ("train", "val", "test"))
    assert cub.classes.names == ("Black Tern", "Blue Jay", "Crested Auklet")
    assert (len(train), [s.labels for s in val], len(test)) == (27, [(0,), (1,), (2,)], 6)
    assert test[-1].instances == (Instance(2, (10, 5, 40, 25)),)


def test_cub_accepts_headers_bom_crlf_and_any_row_order(tmp_path):
    root = fakes.write_cub(tmp_path)
    expected = CUBCatalog(root).samples("test")
    for path in root.glob("*.txt"):
        lines = [
            line.replace(" ", "\t", 1) + " " for line in reversed(path.read_text().splitlines())
        ]
        path.write_bytes("\r\n\r\n".join(["\ufeffid value", *lines]).encode())
    assert CUBCatalog(root).samples("test") == expected


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("bounding_boxes.txt", "66 1 2 3", "line 37"),
        ("bounding_boxes.txt", "66 1 2 nan 4", "line 37"),
        ("image_class_labels.txt", "66 2", "two different rows for 66"),
        ("train_test_split.txt", "900 2", "line 37"),
        ("images.txt", "900 new.jpg", "no row for 900"),
    ],
)
def test_cub_rejects_malformed_lists(tmp_path, name, line, message):
    path = fakes.write_cub(tmp_path) / name
    fakes.write_lines(path, *path.read_text().splitlines(), line)
    with pytest.raises(HeatboxError, match=rf"\.txt.*{message}"):
        CUBCatalog(path.parent).samples("test")


def test_train_split_reads_no_boxes_or_masks(tmp_path):
    cub, voc = fakes.write_cub(tmp_path), fakes.write_voc(tmp_path)
    imagenet = fakes.write_imagenet(tmp_path / "imagenet", "train")
    fakes.write_lines(cub / "bounding_boxes.txt", "1 invalid")
    fakes.write_lines(imagenet / "LOC_train_solution.csv", "n1,invalid")
    fakes.write_voc_xml(voc / "Annotations/000001.xml", [("cat", ("invalid",) * 4)])
    scenes = ScenesCatalog({"train": 3})
    for catalog in (CUBCatalog(cub), VOCCatalog(voc), ImageNetCatalog(imagenet), scenes):
        samples = catalog.samples("train")
        assert samples
        assert all(s.labels and not s.instances and s.mask is None for s in samples)


@pytest.mark.parametrize(
    "parts",
    [
        ("kaggle", "mapping", "csv"),
        ("kaggle", "mapping", "xml"),
        ("kaggle", "csv", "xml", "devkit"),
        ("train", "devkit"),
        ("train", "sorted"),
        ("sorted", "csv"),
        ("devkit",),
    ],
    ids="-".join,
)
def test_imagenet_layouts_agree(tmp_path, parts):
    imagenet = ImageNetCatalog(fakes.write_imagenet(tmp_path, *parts))
    test = imagenet.samples("test")
    assert len(imagenet.classes) == (3 if {"mapping", "train"} & set(parts) else 1000)
    assert [imagenet.classes.ids[s.labels[0]] for s in test] == list(fakes.SYNSETS) * 2
    assert imagenet.classes.names[test[0].labels[0]] == "tench"
    boxes = fakes.IMAGENET_BOXES if {"csv", "xml"} & set(parts) else []
    assert all(sample.boxes(sample.labels[0]) == boxes for sample in test)
    assert len(imagenet.samples("train")) == (12 if "train" in parts else 0)


def test_imagenet_reads_official_validation_archives(tmp_path, cache):
    root = fakes.write_imagenet(tmp_path / "data", "devkit")
    shutil.make_archive(root / "ILSVRC2012_img_val", "tar", root / "val")
    shutil.make_archive(root / "ILSVRC2012_devkit_t12", "gztar", root, "ILSVRC2012_devkit_t12")
    expected = [sample.labels for sample in ImageNetCatalog(root).samples("test")]
    shutil.rmtree(root / "val")
    shutil.rmtree(root / "ILSVRC2012_devkit_t12")
    assert [sample.labels for sample in ImageNetCatalog(root).samples("test")] == expected


def test_imagenet_val_boxes_come_from_train_annotations(tmp_path):
    root = fakes.write_imagenet(tmp_path, "train")
    fakes.write_lines(
        root / "LOC_train_solution.csv", *(f"n01440764_{n},n01440764 1 2 3 4" for n in range(4))
    )
    val = ImageNetCatalog(root, val_fraction=0.25).samples("val")
    assert [sample.boxes(sample.labels[0]) for sample in val] == [[(1, 2, 3, 4)], [], []]


@pytest.mark.parametrize(
    ("parts", "missing_file", "message"),
    [
        (("train",), None, "has no label"),
        (("csv",), "val/ILSVRC2012_val_00000002.JPEG", "lacks 1 of the images"),
        (
            ("xml",),
            "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000002.xml",
            "00000002.JPEG has no bounding box",
        ),
    ],
)
def test_imagenet_rejects_incomplete_data(tmp_path, parts, missing_file, message):
    root = fakes.write_imagenet(tmp_path, *parts)
    if missing_file:
        (root / missing_file).unlink()
    with pytest.raises(HeatboxError, match=message):
        ImageNetCatalog(root).samples("test")


def test_voc_reads_labels_boxes_and_masks(tmp_path):
    unmasked, masked = VOCCatalog(fakes.write_voc(tmp_path)).samples("test")[:2]
    assert (unmasked.labels, unmasked.ignored_labels, unmasked.mask) == ((CAT,), (DOG,), None)
    assert masked.instances == (
        Instance(CAT, (0, 0, 45.70000076293945, 20)),
        Instance(DOG, (4, 4, 9, 9), difficult=True),
        Instance(PERSON, (30, 20, 60, 40)),
    )
    assert set(np.unique(read_single_channel(masked.mask))) == {0, CAT + 1, PERSON + 1, 255}


def test_voc_boxes_are_clamped_only_in_custom_datasets(tmp_path):
    objects = [("cat", (0, 0, 30, 20))]
    root = fakes.write_voc(tmp_path / "benchmark")
    fakes.write_voc_xml(root / "Annotations/000014.xml", objects)
    assert VOCCatalog(root).samples("test")[0].boxes(CAT) == [(-1, -1, 30, 20)]
    fakes.write_random_image(tmp_path / "custom/val/a.jpg")
    fakes.write_voc_xml(tmp_path / "custom/val/a.xml", objects)
    assert DirectoryCatalog(tmp_path / "custom").samples("val")[0].boxes(0) == [(0, 0, 30, 20)]


@pytest.mark.parametrize(
    ("year", "fraction", "sizes"),
    [(2007, None, [10, 4, 4]), (2007, 0.5, [7, 7, 4]), (2012, None, [9, 1, 4])],
)
def test_voc_splits_are_disjoint(tmp_path, year, fraction, sizes):
    voc = VOCCatalog(fakes.write_voc(tmp_path, year), year, fraction)
    splits = [{sample.id for sample in voc.samples(split)} for split in ("train", "val", "test")]
    assert list(map(len, splits)) == sizes
    assert len(set.union(*splits)) == sum(sizes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "no element found"),
        ("<name>cat", "<name>kat", "'kat' is not one"),
        ("45.70000076293945", "wide", "xmax must be a number, got 'wide'"),
        ("<ymax>20</ymax>", "", "no bndbox/ymax"),
        ("45.70000076293945", "-5", "ends before it starts"),
    ],
)
def test_voc_rejects_malformed_xml(tmp_path, old, new, message):
    root = fakes.write_voc(tmp_path)
    path = root / "Annotations/000014.xml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(HeatboxError, match=rf"000014\.xml.*{message}"):
        VOCCatalog(root).samples("test")


@pytest.mark.parametrize("max_objects", [1, 3])
def test_scenes_have_exact_boxes(max_objects):
    samples = ScenesCatalog({"test": 24}, max_objects).samples("test")
    assert max(len(sample.labels) for sample in samples) == max_objects
    for sample in samples:
        mask = read_single_channel(sample.mask)
        assert tuple(np.unique(mask)[1:] - 1) == sample.labels
        for label, box, *_ in sample.instances:
            rows, columns = np.nonzero(mask == label + 1)
            assert box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


@requires_shared_data
@pytest.mark.parametrize(
    ("catalog_class", "directory", "sizes"),
    [
        (CUBCatalog, "cub/CUB_200_2011", [1350, 150, 703]),
        (ImageNetCatalog, "imagenet", [0, 0, 500]),
        (ImageNetCatalog, "imagenette", [1980, 20, 500]),
        (VOCCatalog, "voc/VOCdevkit/VOC2007", [579, 621, 500]),
    ],
)
def test_real_datasets_have_expected_split_sizes(catalog_class, directory, sizes):
    catalog = catalog_class(SHARED_DIRECTORY / "data" / directory)
    assert [len(catalog.samples(split)) for split in ("train", "val", "test")] == sizes
    assert all(sample.instances for sample in catalog.samples("test"))


@requires_shared_data
def test_real_imagenet_devkit_csv_and_xml_agree(tmp_path):
    root = SHARED_DIRECTORY / "data/imagenet"
    expected = ImageNetCatalog(root).samples("test")
    (tmp_path / "val").symlink_to(root / "ILSVRC/Data/CLS-LOC/val")
    (tmp_path / "ILSVRC2012_devkit_t12").symlink_to(root / "ILSVRC2012_devkit_t12")
    assert [s.labels for s in ImageNetCatalog(tmp_path).samples("test")] == [
        s.labels for s in expected
    ]
    (tmp_path / "ILSVRC").symlink_to(root / "ILSVRC")
    assert [s.instances for s in ImageNetCatalog(tmp_path).samples("test")] == [
        s.instances for s in expected
    ]
