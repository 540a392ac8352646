"""Every file reader, on alternative encodings and on corrupt files."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Captions, VQAFiles
from heatbox import HeatboxError, load
from heatbox.checkpoint.migrations import METADATA_KEY
from heatbox.checkpoint.serialization import read_checkpoint, write_network
from heatbox.data.attributes import read_attributes
from heatbox.data.datasets import cub, imagenet, voc
from heatbox.data.datasets.directory import DirectoryCatalog
from heatbox.io import downloads
from heatbox.io.images import decode_image
from heatbox.io.readers import MAX_BYTES
from heatbox.networks import CamNetwork
from heatbox.protocol.map_files import read_map, read_metadata
from heatbox.records import Classes
from heatbox_cli.config.recipes import find_config, read_settings
from heatbox_cli.training.lightning_cli import HeatboxCLI
from tests.helpers import fakes

SPLITS = ("train", "val", "test")
NO_HOLDOUT = {"val_fraction": 0, "test_fraction": 0}
NAMES = ("café", "dog")
LABELED = [(n, NAMES[n % 2]) for n in range(4)]


def read_catalog(catalog):
    return catalog.classes, [list(catalog.samples(split, located=True)) for split in SPLITS]


def write_dataset(root, files):
    """Write four images and `files`. Return the first file's path and a function that reads all."""
    for n, _ in LABELED:
        fakes.write_random_image(root / f"p{n}.jpg", seed=n)
    paths = [fakes.write_lines(root / name, *lines) for name, lines in files.items()]
    return paths[0], lambda: read_catalog(DirectoryCatalog(root, **NO_HOLDOUT))


def write_yolo(root, first, names):
    files = {f"p{n}.txt": [f"{n % 2} 0.5 0.5 0.2 0.4", "1 0.3 0.3 0.1 0.1"] for n, _ in LABELED}
    files |= names
    return write_dataset(root, {first: files[first]} | files)


def write_coco(root):
    content = {
        "images": [
            {"id": n, "file_name": f"p{n}.jpg", "width": 60, "height": 40} for n in range(4)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": n, "category_id": n % 2, "bbox": [1, 2, 9, 9]} for n in range(4)
        ],
    }
    return write_dataset(root, {"coco.json": json.dumps(content, indent=1).splitlines()})


def write_table(root):
    rows = (f"p{n}.jpg,{name},1,2,30,20,train" for n, name in LABELED)
    return write_dataset(root, {"labels.csv": ["file,label,xmin,ymin,xmax,ymax,split", *rows]})


def write_split_list(root):
    rows = [f"p{n}.jpg,{name}" for n, name in LABELED]
    return write_dataset(root, {"test.txt": ["p0.jpg", "p1.jpg"], "labels.csv": rows})


def write_sidecar_xml(root):
    paths = [
        fakes.write_voc_xml(root / f"p{n}.xml", [(name, (1, 2, 30, 20))]) for n, name in LABELED
    ]
    return paths[0], write_dataset(root, {"notes.md": []})[1]


def write_captions(root):
    rows = (f"p{n}.jpg,A {name} at dusk" for n, name in LABELED)
    path, _ = write_dataset(root, {"captions.csv": ["image,caption", *rows]})
    return path, lambda: read_catalog(
        Captions("dog", fewest=1, root=str(root), **NO_HOLDOUT).catalog
    )


def write_vqa(root):
    ids = [{"image_id": n, "question_id": n} for n, _ in LABELED]
    content = {
        "questions": [entry | {"question": "Is it?"} for entry in ids],
        "annotations": [
            entry | {"answers": [{"answer": NAMES[n % 2]}]} for n, entry in enumerate(ids)
        ],
    }
    path, _ = write_dataset(root, {"vqa.json": json.dumps(content, indent=1).splitlines()})
    return path, lambda: VQAFiles(str(root), **NO_HOLDOUT).read_split("train")


def write_cub(root, name):
    return (directory := fakes.write_cub(root)) / name, lambda: read_catalog(
        cub.CUBCatalog(directory)
    )


def write_voc(root, name):
    return (directory := fakes.write_voc(root)) / name, lambda: read_catalog(
        voc.VOCCatalog(directory)
    )


def write_imagenet(root, name):
    fakes.write_imagenet(root, "train", "mapping", "csv")
    return root / name, lambda: read_catalog(imagenet.ImageNetCatalog(root))


def write_metadata(root, name):
    fakes.write_lines(root / "image_ids.txt", "a.jpg", "b.jpg")
    fakes.write_lines(root / "image_sizes.txt", "a.jpg,60,40", "b.jpg,60,40")
    fakes.write_lines(root / "localization.txt", "a.jpg,1,2,30,20", "b.jpg,1,2,30,20")
    return root / name, lambda: read_metadata(root, with_masks=False)


def write_attributes(root):
    path = fakes.write_lines(root / "classes.csv", "class,legs,fur", "café,0,0.5", "dog,4,1")
    return path, lambda: repr(read_attributes(path))


def write_recipe(root):
    path = fakes.write_lines(root / "recipe.yaml", "model:", "  lr: 0.1", "data:", "  root: café")
    return path, lambda: read_settings(path)


TEXT_CASES = {
    "table": write_table,
    "split list": write_split_list,
    "coco": write_coco,
    "xml": write_sidecar_xml,
    "yolo rows": lambda root: write_yolo(root, "p0.txt", {"classes.txt": NAMES}),
    "yolo names": lambda root: write_yolo(root, "classes.txt", {"classes.txt": NAMES}),
    "yolo settings": lambda root: write_yolo(
        root, "data.yaml", {"data.yaml": ["names:", "- a", "- b"]}
    ),
    "captions": write_captions,
    "vqa": write_vqa,
    "cub images": lambda root: write_cub(root, "images.txt"),
    "cub boxes": lambda root: write_cub(root, "bounding_boxes.txt"),
    "voc list": lambda root: write_voc(root, "ImageSets/Main/test.txt"),
    "imagenet boxes": lambda root: write_imagenet(root, "LOC_val_solution.csv"),
    "imagenet names": lambda root: write_imagenet(root, "LOC_synset_mapping.txt"),
    "map sizes": lambda root: write_metadata(root, "image_sizes.txt"),
    "map boxes": lambda root: write_metadata(root, "localization.txt"),
    "attributes": write_attributes,
    "recipe": write_recipe,
}


def write_image(root, suffix):
    path = fakes.write_random_image(root / f"photo.{suffix}")
    return path, lambda: decode_image(path).image.tobytes()


def write_map(root):
    np.save(root / "a.npy", np.eye(3))
    return root / "a.npy", lambda: read_map(root, "a")


def write_archive(root, kind):
    for n in range(3):
        fakes.write_lines(root / f"source/{n}.txt", *range(40 * n))
    path = Path(shutil.make_archive(root / "data", kind, root / "source"))

    def read_members():
        directory = downloads.extract_archives([path])
        try:
            return sorted(file.read_bytes() for file in directory.rglob("*") if file.is_file())
        finally:
            shutil.rmtree(directory)

    return path, read_members


def create_network():
    return CamNetwork(Classes(NAMES, NAMES), "test_resnet", pretrained=False, image_size=32)


def write_checkpoint(root):
    write_network(create_network(), path := root / "best.ckpt")
    return path, lambda: [t.tolist() for t in read_checkpoint(path)["state_dict"].values()]


CHECKSUMMED_CASES = {
    "tgz": lambda root: write_archive(root, "gztar"),
    "checkpoint": write_checkpoint,
}
BINARY_CASES = {
    **{
        s: lambda root, s=s: write_image(root, s)
        for s in ("jpg", "png", "tif", "webp", "gif", "bmp")
    },
    "npy": write_map,
    "zip": lambda root: write_archive(root, "zip"),
}
TOKENS = ('"', ",", "\n", "\0", "-", "nan", "1e999", "9" * 400, "[]", "{}", "null", "<", "&", "../")


@st.composite
def corrupt_bytes(draw, content):
    start = draw(st.integers(0, len(content) - 1))
    length = draw(st.sampled_from([0, 1, 2, 8, len(content)]))
    tokens = st.sampled_from(TOKENS).map(str.encode)
    return content[:start] + draw(tokens | st.binary(max_size=2)) + content[start + length :]


@contextmanager
def replace_content(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize("kind", TEXT_CASES)
def test_text_readers_accept_any_encoding_and_line_ending(kind, tmp_path):
    path, read = TEXT_CASES[kind](tmp_path)
    lines, expected = path.read_text().splitlines(), read()

    @given(
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        st.sampled_from(["\n", "\r\n", "\r", " \n", "\n\n"]),
        st.integers(0, 1),
        st.integers(0, 2),
    )
    def check(encoding, line_ending, before, after):
        with replace_content(
            path,
            (line_ending * before + line_ending.join(lines) + line_ending * after).encode(encoding),
        ):
            assert read() == expected

    check()


@pytest.mark.parametrize("kind", TEXT_CASES | BINARY_CASES | CHECKSUMMED_CASES)
def test_corrupt_file_raises_only_errors_that_name_it(kind, tmp_path):
    path, read = (TEXT_CASES | BINARY_CASES | CHECKSUMMED_CASES)[kind](tmp_path)
    expected, errors = read(), []

    @given(corrupt_bytes(path.read_bytes()))
    def check(content):
        with replace_content(path, content):
            try:
                result = read()
            except HeatboxError as error:
                errors.append(str(error))
            else:
                assert kind not in CHECKSUMMED_CASES or result == expected

    check()
    assert errors
    assert [message for message in errors if str(tmp_path) not in message] == []


@pytest.mark.parametrize("kind", [*TEXT_CASES, "jpg", "npy"])
def test_oversized_file_is_rejected_before_reading(kind, tmp_path):
    path, read = (TEXT_CASES | BINARY_CASES)[kind](tmp_path)
    with path.open("r+b") as file:
        file.truncate(MAX_BYTES + 1)  # sparse
    with pytest.raises(HeatboxError, match=rf"{path.name}: it is over"):
        read()


def test_yolo_is_detected_in_utf_16(tmp_path):
    _, read = TEXT_CASES["yolo rows"](tmp_path)
    expected = read()
    for path in tmp_path.glob("*.txt"):
        path.write_text(path.read_text(), "utf-16")
    assert read() == expected


def test_archive_larger_than_free_space_is_rejected(tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    for kind in ("zip", "gztar"):
        with pytest.raises(HeatboxError, match="would not fit"):
            write_archive(tmp_path / kind, kind)[1]()


def test_postscript_is_not_executed(tmp_path):
    with pytest.raises(HeatboxError, match="PostScript program"):
        decode_image(fakes.write_random_image(tmp_path / "photo.jpg", format="EPS"))


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_checkpoint_executes_no_code_and_reads_no_other_file(tmp_path):
    path, _ = write_checkpoint(tmp_path)
    valid = read_checkpoint(path)
    torch.save(valid | {"extra": TouchOnUnpickle(tmp_path / "touched")}, path)
    with pytest.raises(HeatboxError, match=r"best\.ckpt"):
        load(path)
    assert not (tmp_path / "touched").exists()
    valid[METADATA_KEY]["settings"]["pretrained"] = str(tmp_path / "absent.pth")
    torch.save(valid, path)
    assert load(path).network.classes.names == NAMES
    for key in valid[METADATA_KEY].keys() - {"negatives", "class_threshold"}:  # 0.4.0 has neither
        torch.save(
            valid | {METADATA_KEY: {k: v for k, v in valid[METADATA_KEY].items() if k != key}}, path
        )
        with pytest.raises(HeatboxError, match=r"best\.ckpt"):
            load(path)


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("table", "p1.jpg,dog", 'p1.jpg,"dog', "never closed"),
        ("table", "p1.jpg,dog", "p1.jpg,#N/A", "an error value"),
        ("table", "p3.jpg,dog", "p3.jpg,do\0\0", "zero bytes"),
        ("coco", '"dog"', "null", "has no name"),
        ("coco", '"categories"', '"kinds"', "`categories` is missing"),
        ("yolo settings", "- b", "- b\nnames: [b, a]", "names twice"),
        ("recipe", "data:", "model:", "model twice"),
    ],
)
def test_parsable_corruption_is_rejected(kind, old, new, message, tmp_path):
    path, read = TEXT_CASES[kind](tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(HeatboxError, match=rf"{path.name}.*{message}"):
        read()


def test_tar_truncated_between_members_is_rejected(tmp_path):
    path, read = write_archive(tmp_path, "tar")
    content = path.read_bytes().rstrip(b"\0")
    path.write_bytes(content + bytes(-len(content) % 512))
    with pytest.raises(HeatboxError, match="cut off"):
        read()


def test_imagenet_train_boxes_with_extra_column_are_rejected(tmp_path):
    fakes.write_imagenet(tmp_path, "train")
    fakes.write_lines(tmp_path / "LOC_train_solution.csv", "0,n01440764_0,n01440764 1 2 3 4")
    with pytest.raises(HeatboxError, match="line 1"):
        imagenet.ImageNetCatalog(tmp_path, 0.3).samples("val")


def test_yolo_accepts_comments_and_any_split_list_name(tmp_path):
    settings = {"data.yaml": ["names: [a, b]", "val: holdout.txt"], "holdout.txt": ["./p3.jpg"]}
    _, read = write_yolo(tmp_path, "data.yaml", settings)
    for path in tmp_path.glob("p*.txt"):
        fakes.write_lines(path, "# class x y w h", path.read_text())
    assert [sample.id for sample in read()[1][1]] == ["p3.jpg"]


def test_summary_lists_skipped_files(tmp_path):
    write_dataset(tmp_path, {"phone.HEIC": [], "labels.csv": ["p0.jpg cat", "p1.jpg dog"]})
    summary = DirectoryCatalog(tmp_path).format_summary()
    assert "phone.HEIC" in summary
    assert "labels.csv" in summary


def test_recipe_in_utf_16_is_parsed(tmp_path):
    (path := tmp_path / "utf_16.yaml").write_text(find_config("cam/scenes").read_text(), "utf-16")
    utf_16, utf_8 = (
        HeatboxCLI("fit", [f"--config={p}"]) for p in (path, find_config("cam/scenes"))
    )
    assert utf_16.resolved == utf_8.resolved
