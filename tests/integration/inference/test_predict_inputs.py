"""Which files `predict` reads or reports, and names that are not UTF-8."""

import errno
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from PIL import Image

from heatbox import HeatboxError, load
from heatbox.checkpoint.serialization import write_network
from heatbox.networks import RelationNetwork
from heatbox.records import Classes
from heatbox.visualization.drawing import draw_text
from tests.helpers.commands import run_command, run_expecting_error
from tests.helpers.fakes import write_lines, write_random_image
from tests.helpers.predicting import ALL_OUTPUTS, read_labels, read_predictions, write_model

IMAGE_DIRECTORY, OUTPUT_DIRECTORY = Path("images"), Path("out")
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
DICOM = bytes(128) + b"DICM"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_random_image(IMAGE_DIRECTORY / "a.png")
    return ("predict", write_model(Path("model.ckpt")), IMAGE_DIRECTORY, "--out", OUTPUT_DIRECTORY)


def read_image_names():
    return [Path(entry["image"]).name for entry in read_predictions(OUTPUT_DIRECTORY)]


def test_undecodable_inputs_are_reported(command, monkeypatch):
    for name, content in {"b.HEIC": HEIC, "c.jpg": HEIC, "IM01": DICOM, "d.cr3": b"?"}.items():
        (IMAGE_DIRECTORY / name).write_bytes(content)
    write_random_image(IMAGE_DIRECTORY / "thumbnail.nef", format="TIFF")
    (IMAGE_DIRECTORY / "truncated").write_bytes(b"\xff\xd8\xff\xe0")
    (IMAGE_DIRECTORY / "volume").symlink_to("unmounted")
    os.mkfifo(IMAGE_DIRECTORY / "pipe.png")
    write_random_image(IMAGE_DIRECTORY / "private/e.png")
    list_directory = os.listdir

    def deny_private(path):  # permission bits do not apply to root
        if Path(path).name == "private":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return list_directory(path)

    monkeypatch.setattr(os, "listdir", deny_private)
    message = run_expecting_error(*command)
    for expected in [
        "9 of 10 image(s) failed",
        "b.HEIC: HEIC files are not supported",
        "c.jpg: HEIC",
        "IM01: DICOM",
        "d.cr3: camera raw",
        "thumbnail.nef: camera raw",
        "truncated: ",
        "volume: it is a broken symbolic link to unmounted",
        "pipe.png: it is not a regular file",
        "private: Permission denied",
    ]:
        assert expected in message
    assert read_image_names() == ["a.png"]


def test_images_are_found_by_content(command):
    names = ["a", "b.heic", "c.txt", "d.0.mask.png", "e.overlay.jpg"]
    for name in names:
        write_random_image(IMAGE_DIRECTORY / name, format="JPEG")
    write_lines(IMAGE_DIRECTORY / "README", "BMW photos")
    (IMAGE_DIRECTORY / "notes.txt").symlink_to("missing")
    run_command(*command, IMAGE_DIRECTORY / "a")
    assert read_image_names() == sorted([*names, "a.png"])


def test_sidecars_of_similar_names_stay_distinct(command):
    paths = [IMAGE_DIRECTORY / "a.png", write_random_image(IMAGE_DIRECTORY / "a", format="PNG")]
    run_command("predict", "model.ckpt", *paths, "--out", OUTPUT_DIRECTORY, "--format", "voc")
    filenames = [
        ElementTree.parse(path).findtext("filename") for path in OUTPUT_DIRECTORY.glob("voc/*")
    ]
    assert sorted(filenames) == ["a", "a.png"]


def test_support_reports_every_undecodable_example(tmp_path):
    model, support = tmp_path / "model.ckpt", tmp_path / "support"
    write_network(RelationNetwork(Classes((), ())), model)
    write_random_image(support / "cat/no_extension", format="PNG")
    write_random_image(support / "dog/a.mask.png")
    assert load(model, support=support).network.classes.names == ("cat", "dog")
    (support / "cat/b.heic").write_bytes(HEIC)
    (support / "fox").symlink_to("missing")
    with pytest.raises(HeatboxError, match=r"(?s)2 support.*b\.heic: HEIC.*fox: it is a broken"):
        load(model, support=support)


def test_class_names_are_valid_in_every_output(command, capsys):
    names = (os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8"), "a\u200cb")
    expected = ["caf\\xe9", "caf\\xe8", "a\u200cb"]
    model, images, output = write_model(Path("names.ckpt"), names), Path("named"), Path(names[0])
    paths = [
        write_random_image(images / name / f"{index}{name}.png") for index, name in enumerate(names)
    ]
    arguments = ("predict", model, *paths, *ALL_OUTPUTS)
    run_command(*arguments, "--out", output, "--labels_from", "folders")
    assert "caf\\xe9/predictions.json" in capsys.readouterr().out
    assert read_labels(output) == [[name] for name in expected]
    assert [Path(entry["image"]) for entry in read_predictions(output)] == paths
    coco = json.loads((output / "coco.json").read_bytes())
    assert [category["name"] for category in coco["categories"]] == expected
    assert [images / image["file_name"] for image in coco["images"]] == paths
    xml_paths = [output / "voc" / path.relative_to(images).with_suffix(".xml") for path in paths]
    assert [ElementTree.parse(path).findtext("object/name") for path in xml_paths] == expected
    assert (output / "yolo/classes.txt").read_text("utf-8").splitlines() == expected
    assert [*yaml.safe_load((output / "yolo/data.yaml").read_bytes())["names"].values()] == expected
    for export in ("coco.json", "voc", "yolo"):
        run_command(*arguments, "--out", OUTPUT_DIRECTORY, "--labels_from", output / export)
        assert read_labels(OUTPUT_DIRECTORY) == read_labels(output)
    write_lines(paths[0], "text")
    assert "0caf\\xe9.png" in run_expecting_error(*arguments, "--out", OUTPUT_DIRECTORY)


def test_captions_distinguish_non_ascii_characters():
    characters, renderings = "\xe9\xf6\u0436\udce9\udce8", set()
    for character in characters:
        draw_text(image := Image.new("RGB", (60, 20)), character, (0, 0), "red")
        renderings.add(image.tobytes())
    assert len(renderings) == len(characters)
