"""Custom dataset directories, in every supported layout and annotation format."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from heatbox import HeatboxError
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.data.splits import generate_splits
from heatbox.records import Sample
from tests.helpers.commands import (
    MINIMAL,
    SHARED_DIRECTORY,
    read_metrics,
    requires_shared_data,
    run_command,
    run_expecting_error,
)
from tests.helpers.fakes import write_lines, write_random_image, write_voc_xml

SPLITS = ("train", "val", "test")
LABELS_BY_FILE = {f"{n}.jpg": ("cat", "Größe")[n % 2] for n in range(20)}
BOX = (15.0, 10.0, 45.0, 30.0)  # in fakes.SIZE


def write_images(directory, names=LABELS_BY_FILE):
    for seed, name in enumerate(names):
        write_random_image(directory / name, seed=seed, format="JPEG")
    return directory


def get_labels(catalog):
    """Map each image's file name to its class names, joined by `+`."""
    samples = [sample for split in SPLITS for sample in catalog.samples(split)]
    return {
        Path(s.path).name: "+".join(catalog.classes.names[k] for k in s.labels) for s in samples
    }


def get_ids(catalog, split):
    return [sample.id for sample in catalog.samples(split)]


def write_coco(path, names=LABELS_BY_FILE, **overrides):
    content = {
        "images": [
            {"id": n, "file_name": name, "width": 60, "height": 40} for n, name in enumerate(names)
        ],
        "categories": [
            {"id": 7, "name": "Größe"},
            {"id": 0, "name": "cat"},
            {"id": 3, "name": "x"},
        ],
        "annotations": [
            {"image_id": n, "category_id": 7 * (label != "cat"), "bbox": [15, 10, 30, 20]}
            for n, label in enumerate(names.values())
        ],
    }
    return write_lines(path, json.dumps(content | overrides))


def write_voc(root):
    for name, label in LABELS_BY_FILE.items():
        write_voc_xml(
            root / "Annotations" / name.replace("jpg", "XML"), [(label, (16, 11, 45, 30))]
        )


def write_yolo(root):
    write_lines(root / "data.yaml", "names: [Größe, cat]")
    for name, label in LABELS_BY_FILE.items():
        write_lines(
            root / "labels" / name.replace("jpg", "txt"), f"{int(label == 'cat')} .5 .5 .5 .5\r", ""
        )


def write_yolo_polygons(root):
    write_lines(root / "classes.txt", "cat", "Größe")
    for name, label in LABELS_BY_FILE.items():
        row = f"{int(label != 'cat')} 0.25 0.25 0.75 0.5 0.5 0.75"
        write_lines(root / "images" / name.replace("jpg", "txt"), row)


def write_table(root):
    rows = (f"{name};60;40;{label};15,0;10;45;30" for name, label in LABELS_BY_FILE.items())
    write_lines(root / "boxes.csv", "filename;width;height;class;xmin;ymin;xmax;ymax", *rows)


@pytest.mark.parametrize(
    "annotate",
    [
        write_voc,
        write_yolo,
        write_yolo_polygons,
        write_table,
        lambda root: write_coco(root / "a/all.json"),
    ],
)
def test_formats_yield_identical_samples(tmp_path, annotate):
    write_images(tmp_path / "images")
    annotate(tmp_path)
    write_lines(tmp_path / "README.txt", "20 photos")
    write_lines(tmp_path / "info.json", "[]")
    write_lines(tmp_path / "costs.csv", "what,price", "camera,300")
    catalog = DirectoryCatalog(tmp_path)
    assert get_labels(catalog) == LABELS_BY_FILE
    assert [len(catalog.samples(split)) for split in SPLITS] == [16, 2, 2]
    assert all(not sample.instances for sample in catalog.samples("train"))
    for sample in catalog.samples("val") + catalog.samples("test"):
        assert sample.boxes(sample.labels[0]) == [BOX]


def test_class_directories_ignore_junk_files_and_normalize_names(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Größe")
    names = ["10/a.JPG", "10/deep/b.Png", "2/c.jpeg", f"{decomposed}/d.jpg", "train/e.jpg", "x.jpg"]
    write_images(tmp_path / "photos", names)
    for junk_file in (".DS_Store", "2/._c.jpeg", "2/Thumbs.db", "__MACOSX/2/c.jpeg", "empty/a.txt"):
        write_lines(tmp_path / "photos" / junk_file, "")
    write_lines(tmp_path / "photos/run/run.json", "{}")
    write_random_image(tmp_path / "photos/run/pictures/val.jpg")
    catalog = DirectoryCatalog(tmp_path)
    assert catalog.classes.names == (decomposed, "train", "2", "10")
    assert {sample.labels[0] for sample in catalog.samples("train")} == {0, 1, 2, 3}
    assert "1 image(s) with no label" in catalog.format_summary()
    assert catalog.classes.index("GRÖSSE") == 0


def test_given_splits_are_preserved_and_missing_split_is_generated(tmp_path):
    train = [f"Train/{label}/{name}" for name, label in LABELS_BY_FILE.items()]
    write_images(tmp_path, [*train, "valid/CAT/v.jpg", "valid/Größe/v.jpg"])
    shutil.copy(tmp_path / "valid/CAT/v.jpg", tmp_path / "Train/cat/leak.jpg")
    catalog = DirectoryCatalog(tmp_path)
    assert catalog.classes.names == ("cat", "Größe")
    assert get_ids(catalog, "val") == ["valid/CAT/v.jpg", "valid/Größe/v.jpg"]
    assert sorted(get_ids(catalog, "train") + get_ids(catalog, "test")) == sorted(train)
    assert sorted(sample.labels for sample in catalog.samples("test")) == [(0,), (1,)]
    assert "leak.jpg" in catalog.format_summary()


@pytest.mark.parametrize("pattern", ["{}/images", "images/{}"])
def test_yolo_resolves_equal_file_names_by_split(tmp_path, pattern):
    for seed, split in enumerate(("train", "val")):
        for label in (0, 1):
            write_random_image(
                tmp_path / pattern.format(split) / f"{label}.jpg", seed=2 * seed + label
            )
            file = tmp_path / pattern.format(split).replace("images", "labels") / f"{label}.txt"
            write_lines(file, f"{label ^ seed} 0.5 0.5 0.5 0.5 0.9")
    catalog = DirectoryCatalog(tmp_path)
    assert [[s.labels[0] for s in catalog.samples(split)] for split in SPLITS] == [
        [0, 1],
        [1, 0],
        [],
    ]


def test_splits_are_read_from_file_names_and_lists(tmp_path):
    write_images(tmp_path / "images")
    first, rest = dict(list(LABELS_BY_FILE.items())[:3]), dict(list(LABELS_BY_FILE.items())[3:])
    write_coco(tmp_path / "instances_val2017.json", first)
    write_coco(tmp_path / "instances_train2017.json", rest)
    assert get_ids(DirectoryCatalog(tmp_path), "val") == [f"images/{name}" for name in first]
    write_voc(tmp_path)
    write_lines(tmp_path / "ImageSets/Main/test.txt", "4", "5")
    with pytest.raises(HeatboxError, match=r"set --data\.format"):
        DirectoryCatalog(tmp_path)
    assert get_ids(DirectoryCatalog(tmp_path, format="voc"), "test") == [
        "images/4.jpg",
        "images/5.jpg",
    ]


def test_class_directories_accept_partial_box_annotations(tmp_path):
    write_images(tmp_path, [f"{label}/{name}" for name, label in LABELS_BY_FILE.items()])
    write_voc_xml(tmp_path / "cat/0.xml", [("Cat", BOX)])
    write_voc_xml(tmp_path / "cat/1.xml", [("cat", BOX)])  # 1.jpg is in the other directory
    catalog = DirectoryCatalog(tmp_path)
    assert get_labels(catalog) == LABELS_BY_FILE
    assert "1 with boxes" in catalog.format_summary()
    assert "1 annotation file(s) with no image" in catalog.format_summary()


@pytest.mark.parametrize(
    ("prefix", "row", "line_ending"),
    [
        ("", "{name},{label}", "\n"),
        ("\ufeffPath;Label\r\n", "images\\{name};{label}", "\r\n"),
        ("My photos,,\r,,\rLABEL,notes,File\r", '"{label}","a, b","./images/{name}"', "\r,,\r"),
        ("sep=\t\nimage\tspecies\n", " {NAME} \t{label} ", "\n\n"),
        (",id,breed\n", "{index},{stem},{label}", "\n"),
        ("file,cat,Größe\n", "C:\\Users\\me\\images\\{name},{cat},{other}", "\n"),
    ],
)
def test_table_dialects_yield_identical_labels(tmp_path, prefix, row, line_ending):
    names = {f"p{name}": label for name, label in LABELS_BY_FILE.items()}
    write_images(tmp_path / "images", names)
    rows = [
        row.format(
            name=name, NAME=name.upper(), stem=name[:-4], label=label, index=index,
            cat=int(label == "cat"), other=str(label != "cat").upper(),
        )
        for index, (name, label) in enumerate(names.items())
    ]  # fmt: skip
    (tmp_path / "Labels.CSV").write_bytes((prefix + line_ending.join(rows)).encode())
    assert (
        get_labels(DirectoryCatalog(tmp_path))
        == get_labels(DirectoryCatalog(tmp_path / "Labels.CSV"))
        == names
    )


@pytest.mark.parametrize(
    "multilabel_rows",
    [
        "0.jpg,a;b", "0.jpg,a|b", '0.jpg,"b, a"', "0.jpg,a\n0.jpg,b", "file,labels\n0.jpg,a,b",
        "file,tags\n0.jpg,a b",
    ],
)  # fmt: skip
def test_table_accepts_multilabel_encodings(tmp_path, multilabel_rows):
    write_images(tmp_path, ["0.jpg", "1.jpg", "2.jpg"])
    write_lines(tmp_path / "labels.csv", multilabel_rows, "1.jpg,a", '2.jpg,"b"')
    catalog = DirectoryCatalog(tmp_path)
    assert catalog.classes.multilabel
    assert "Indistinguishable" not in catalog.format_summary()
    assert get_labels(catalog) == {"0.jpg": "a+b", "1.jpg": "a", "2.jpg": "b"}


def test_summary_lists_indistinguishable_classes(tmp_path):
    write_images(tmp_path, ["0.jpg", "1.jpg"])
    write_lines(tmp_path / "labels.csv", "0.jpg,a|b|c", "1.jpg,a|c")
    assert DirectoryCatalog(tmp_path).format_summary().endswith("co-occur: a, c")


def test_table_accepts_numbers_and_commas_in_labels(tmp_path):
    write_images(tmp_path)
    write_lines(tmp_path / "labels.csv", "label,id", *(f"{n % 2},{n}" for n in range(20)))
    assert get_labels(DirectoryCatalog(tmp_path)) == {f"{n}.jpg": str(n % 2) for n in range(20)}
    write_lines(tmp_path / "labels.csv", '0.jpg,"tench, Tinca tinca"', "1.jpg,dog")
    assert DirectoryCatalog(tmp_path).classes.names == ("dog", "tench, Tinca tinca")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "0.jpg,cat\nb/0.jpg,cat\nc/gone.jpg,cat", "'c/gone.jpg' was not found"),
        ("a.csv", "gone,cat\n0,cat\n1,dog", "'gone' was not found"),
        ("a.csv", "file,a,b\n0.jpg,cat,old", "which column"),
        (
            "a.csv",
            "file,label,split\n0.jpg,cat,later",
            "line 2: split must be train, val or test, got 'later'",
        ),
        ("a.csv", "file,label,split\n0.jpg,cat,train\n0.jpg,cat,test", "is in train"),
        ("a.csv", "file,label,split\n0.jpg,cat,train\n1.jpg,dog,val", "'dog' has no training"),
        ("a.csv", "0.jpg,Größe".encode("cp1252"), "a.csv: .*UTF-8"),
        ("a.json", '{"images": [', "a.json"),
        ("a.json", '{"images": [{"id": 1}], "annotations": [], "categories": []}', "file_name"),
        ("a.csv", "file,labels\n0.jpg,a b\n1.jpg,a", "if spaces separate"),
        ("a.csv", "file,width,height,label,xmin,ymin,xmax,ymax\n0,600,400,a,1,1,9,9", "specifies"),
        ("annotations.xml", "<annotations><version/></annotations>", "CVAT"),
        ("2.jpg", "text", "1 unusable image"),
        ("0.xml", "<annotation><object>", "0.xml"),
        ("0.txt", "0 30 20 10 10", "0.txt, line 1: the bounding box must be normalized"),
        ("0.txt", "0 .5 .5 .5 .5\n1 .5 .5", "0.txt, line 2"),
    ],
)
def test_invalid_annotations_raise_specific_errors(tmp_path, name, content, message):
    write_images(tmp_path, ["0.jpg", "1.jpg"])
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(HeatboxError, match=message):
        get_labels(DirectoryCatalog(tmp_path))


def test_resolver_rejects_missing_and_ambiguous_names(tmp_path):
    write_images(tmp_path, ["cat/1.jpg", "dog/1.jpg", "dog/2.jpg"])
    for row, message in (("cat/2.jpg,cat", "was not found"), ("1.jpg,cat", "is ambiguous")):
        write_lines(tmp_path / "a.csv", row)
        with pytest.raises(HeatboxError, match=message):
            DirectoryCatalog(tmp_path)


def test_annotated_size_selects_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, size in {"stored": (60, 40), "upright": (40, 60)}.items():
        write_random_image(tmp_path / f"val/{name}.jpg", exif=exif, seed=size[0])
        write_voc_xml(tmp_path / f"val/{name}.xml", [("cat", BOX)], size)
    assert [sample.ignore_exif for sample in DirectoryCatalog(tmp_path).samples("val")] == [
        True,
        False,
    ]
    write_voc_xml(tmp_path / "val/stored.xml", [("cat", BOX)], (600, 400))
    with pytest.raises(HeatboxError, match=r"stored.xml specifies \(600, 400\)"):
        DirectoryCatalog(tmp_path).samples("val")


@pytest.mark.parametrize("header", [",id,label", "no,image,label", "a,b,c"])
def test_table_distinguishes_row_indices_from_numbered_files(tmp_path, header):
    write_images(tmp_path)
    rows = (
        f"{row},{7 * row % 20},{LABELS_BY_FILE[f'{7 * row % 20}.jpg']}{row % 3}"
        for row in range(20)
    )
    write_lines(tmp_path / "train.csv", header, *rows)
    write_lines(tmp_path / "sample_submission.csv", "id,label", "3,x", "4,x")
    assert get_labels(DirectoryCatalog(tmp_path)) == {
        f"{7 * row % 20}.jpg": f"{LABELS_BY_FILE[f'{7 * row % 20}.jpg']}{row % 3}"
        for row in range(20)
    }


def test_table_accepts_label_lists_and_normalized_boxes(tmp_path):
    write_images(tmp_path, ["image.jpg", "1.jpg", "2.jpg"])
    rows = ["image,label,stage,XMin,XMax,YMin,YMax", """image,"['a', 'b']",train,,,,"""]
    write_lines(tmp_path / "a.csv", *rows, "1,['a'],train,,,,", "2,['b'],test,0.25,0.75,0.25,0.75")
    catalog = DirectoryCatalog(tmp_path)
    assert get_labels(catalog) == {"image.jpg": "a+b", "1.jpg": "a", "2.jpg": "b"}
    assert catalog.samples("test")[0].boxes(1) == [BOX]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("data/train", "data/test"),
    ],
)
def test_split_directories_are_recognized_by_common_names(tmp_path, train, test):
    names = [
        f"{split_directory}/{name}/a.jpg"
        for split_directory in (train, test)
        for name in ("cat", "dog")
    ]
    write_images(tmp_path, [*names, "cover.jpg", *["docs/cover.jpg"] * train.startswith("data")])
    catalog = DirectoryCatalog(tmp_path)
    assert (catalog.classes.names, get_ids(catalog, "test")) == (("cat", "dog"), names[2:])


def test_splits_are_read_from_lists_and_yolo_config(tmp_path):
    root = write_images(
        tmp_path / "food", [f"images/{label}/{name}" for name, label in LABELS_BY_FILE.items()]
    )
    write_lines(root / "meta/test.txt", "cat/0", "cat/2.jpg 0")
    assert get_ids(DirectoryCatalog(root), "test") == ["images/cat/0.jpg", "images/cat/2.jpg"]

    root = write_images(tmp_path / "pose", ["images/north/1.jpg", "images/south/1.jpg"])
    for site in ("north", "south"):
        write_lines(root / f"labels/{site}/1.txt", "0 .5 .5 .5 .5 .1 .1 .9 .9")
    config = (
        "train: images/north",
        "val: ../images/south",
        "kpt_shape: [2, 2]",
        "names: {0: no}",
    )
    write_lines(root / "data.yaml", *config)
    for catalog in (DirectoryCatalog(root), DirectoryCatalog(root, root / "labels")):
        (sample,) = catalog.samples("val")
        assert (catalog.classes.names, sample.id, sample.boxes(0)) == (
            ("no",),
            "images/south/1.jpg",
            [BOX],
        )


def test_ambiguous_layouts_are_rejected(tmp_path):
    root = write_images(
        tmp_path / "a", [f"{s}/{c}/1.jpg" for s in ("day", "night") for c in ("cat", "dog")]
    )
    with pytest.raises(HeatboxError, match="same subdirectories"):
        DirectoryCatalog(root)
    assert DirectoryCatalog(root, format="classes").classes.names == ("day", "night")
    write_lines(
        root / "credits.csv", "file,photographer", "day/cat/1.jpg,Ann", "night/cat/1.jpg,Bo"
    )
    with pytest.raises(HeatboxError, match="may define the classes"):
        DirectoryCatalog(root)
    write_lines(root / "labels.csv", "file,label", "day/cat/1.jpg,cat")
    with pytest.raises(HeatboxError, match="both contain labels"):
        DirectoryCatalog(root)
    root = write_images(tmp_path / "b", ["images/1.jpg"])
    for name in ("annotations", "old"):
        write_voc_xml(root / name / "1.xml", [(name, BOX)])
    with pytest.raises(HeatboxError, match="both annotate"):
        DirectoryCatalog(root)


def test_directory_name_does_not_label_negative_or_unannotated_images(tmp_path):
    root = write_images(tmp_path / "raccoon", ["1.jpg", "2.jpg", "3.jpg"])
    write_voc_xml(root / "1.xml", [("raccoon", BOX)])
    write_voc_xml(root / "2.xml", [])
    assert get_labels(DirectoryCatalog(root)) == {"1.jpg": "raccoon", "3.jpg": "raccoon"}
    write_random_image(root / "todo/4.jpg")
    assert DirectoryCatalog(root).classes.names == ("raccoon",)


def test_singleton_classes_do_not_deplete_other_classes():
    groups = [[Sample(f"{n}", "", (min(n, 50),))] for n in range(62)]
    given_splits = {group[0].id: None for group in groups}
    splits, _ = generate_splits(groups, given_splits, {"val": 0.1, "test": 0.1}, 0)
    assert sum(sample.labels == (50,) for sample in splits["train"]) >= 8


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 6), min_size=1), st.integers(1, 3)), min_size=1),
    st.randoms(),
)
def test_generated_splits_partition_samples_and_group_duplicates(group_specs, rng):
    groups = [
        [Sample(f"{n}-{copy}", "", tuple(label)) for copy in range(copy_count)]
        for n, (label, copy_count) in enumerate(group_specs)
    ]
    given_splits = {sample.id: None for group in groups for sample in group}
    splits, dropped = generate_splits(groups, given_splits, {"val": 0.2, "test": 0.2}, 0)
    splits_by_id = {sample.id: split for split, samples in splits.items() for sample in samples}
    assert (sum(map(len, splits.values())), set(splits_by_id), dropped) == (
        len(given_splits),
        set(given_splits),
        [],
    )
    assert all(len({splits_by_id[sample.id] for sample in group}) == 1 for group in groups)
    assert {k for s in splits["train"] for k in s.labels} == {
        k for group_labels, _ in group_specs for k in group_labels
    }
    rng.shuffle(groups)
    assert generate_splits(groups, given_splits, {"val": 0.2, "test": 0.2}, 0)[0] == splits


def test_fit_prints_summary_and_requires_no_boxes(tmp_path, capsys):
    root = write_images(
        tmp_path / "photos", [f"{label}/{name}" for name, label in LABELS_BY_FILE.items()]
    )
    options = ("--data.root", root, "--data.epoch_images", 0, "--run_dir", root / "run")
    run_command("fit", "--config", "cam/folder", *MINIMAL, *options)
    summary = capsys.readouterr().out.splitlines()
    assert "20 images labeled by class directories" in summary[0]
    assert "cat (10), Größe (10)" in summary[1]
    run_command("test", "--run_dir", root / "run")
    assert {"val/top1", "test/top1"} <= set(read_metrics(root / "run"))
    assert "training images" in run_expecting_error(
        "test", "--run_dir", root / "run", "--data.split_seed", 1
    )


@pytest.mark.parametrize("recipe", ["cam/folder", "gcnet/folder"])
def test_fit_rejects_single_class_dataset(tmp_path, recipe):
    root = write_images(tmp_path / "raccoons")
    message = run_expecting_error(
        "fit", "--config", recipe, "--data.root", root, "--run_dir", tmp_path / "run"
    )
    assert "only 'raccoons'" in message
    assert not (tmp_path / "run").exists()


@requires_shared_data
def test_real_custom_datasets_have_expected_classes():
    raccoons, fruit = (
        DirectoryCatalog(SHARED_DIRECTORY / "data/user" / n)
        for n in ("raccoon", "fruits_nuts_coco")
    )
    assert (raccoons.classes.names, len(get_labels(raccoons))) == (("raccoon",), 200)
    assert (fruit.classes.names, len(get_labels(fruit))) == (("date", "fig", "hazelnut"), 18)
    assert fruit.classes.multilabel
