"""Few-shot data: its readers, its splits by class, and the episodes drawn from them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datamodules import CUBEpisodes, FolderEpisodes, MiniImageNet, Omniglot
from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.episode_samplers import EpisodeSampler, EpisodeSpec
from heatbox.data.loading.glyph_dataset import GlyphDataset
from heatbox.data.loading.samplers import BatchRequest
from heatbox.data.synthetic.glyphs import draw_glyph
from heatbox.errors import HeatboxError
from heatbox.io.images import Preprocessing
from heatbox.networks.backbone import Backbone
from tests.helpers import fakes
from tests.helpers.commands import (
    SHARED_DIRECTORY,
    read_metrics,
    requires_shared_data,
    run_command,
    run_expecting_error,
)

SPLITS = ("train", "val", "test")
ALPHABETS = {
    "images_background": {"Latin": 5, "Hebrew": 3},
    "images_evaluation": {"Angelic": 2, "Kannada": 3},
}
SMALL = {"ways": 2, "queries": 1, "evaluation_queries": 1}
QUICK = (
    "--data.ways", 2, "--data.queries", 1, "--data.evaluation_queries", 2,
    "--data.evaluate", "[[2, 1]]", "--data.epoch_episodes", 4, "--data.val_episodes", 5,
    "--data.test_episodes", 5, "--trainer.max_epochs", 1, "--trainer.logger", "false",
)  # fmt: skip
PHOTOS = (
    "fit", "--config", "relation/folder", *QUICK, "--model.backbone", "test_resnet",
    "--model.pretrained", "false", "--model.image_size", 32, "--model.relation_width", 16,
)  # fmt: skip


def write_glyph(path, character, writer):
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_glyph(character, writer).save(path)


@pytest.fixture
def omniglot(tmp_path):
    root = tmp_path / "omniglot"
    for part, alphabets in ALPHABETS.items():
        for alphabet, count in alphabets.items():
            for number, writer in np.ndindex(count, 4):
                name = f"{alphabet}/character{number + 1:02d}"
                write_glyph(root / part / name / f"{writer}.png", name, writer)
    return root


def write_photos(root, names, count=4):
    for label, name in enumerate(names):
        for index in range(count):
            fakes.write_random_image(
                root / name / f"{index}.png", seed=[label, index, len(str(root))]
            )
    return root


def get_class_split(data):
    return {s: {data.catalog.classes.ids[n] for n in data.catalog.class_split[s]} for s in SPLITS}


def alphabets(data):
    return [{key.split("/")[0] for key in side} for side in get_class_split(data).values()]


@given(st.integers(2, 9), st.integers(1, 3), st.integers(1, 3), st.integers(1, 5), st.integers(0))
def test_episode_has_distinct_classes_and_images(ways, shots, queries, kin, seed):
    members = [list(range(10 * label, 10 * label + 6 + label % 3)) for label in range(9)]
    drawer = EpisodeSampler(members, EpisodeSpec(ways, shots, queries), [[0, 1, 2, 3], [4, 5]], kin)
    episode = drawer(seed)
    classes = episode.support[0] // 10
    assert len(set(episode.indices)) == ways * (shots + queries)
    assert len(set(classes)) == ways
    assert (episode.support // 10 == classes).all()
    assert (episode.queries // 10 == classes[episode.answers]).all()
    assert drawer(seed).indices == episode.indices


def test_kin_classes_share_an_alphabet_and_orientation(omniglot):
    data = Omniglot(str(omniglot), kin=2, mirrors=True, **SMALL)
    data.setup("fit")
    for seed in range(20):
        examples = [
            data.samples["train"][p] for p in data.create_episode_sampler()(seed).support[0]
        ]
        names = [data.classes.names[sample.labels[0]].split("/") for sample in examples]
        assert names[0][::2] == names[1][::2]


def test_omniglots_two_splits_and_zips(omniglot, tmp_path):
    vinyals = Omniglot(str(omniglot), **SMALL)
    assert alphabets(vinyals) == [{"Latin", "Angelic"}, {"Hebrew"}, {"Kannada"}]
    train, val, test = alphabets(Omniglot(str(omniglot), split="lake", **SMALL))
    assert (train | val, test) == ({"Latin", "Hebrew"}, {"Angelic", "Kannada"})
    for part in ALPHABETS:
        shutil.make_archive(tmp_path / "zips" / part, "zip", omniglot, part)
    assert get_class_split(Omniglot(str(tmp_path / "zips"), **SMALL)) == get_class_split(vinyals)


def test_split_lists_override_the_default_and_keep_rotations_together(omniglot):
    lists = {"train": "Hebrew", "val": "Kannada", "test": "Latin"}
    for split, name in lists.items():
        lines = (f"{name}/character0{n}/rot{a:03d}\r" for n in (1, 2) for a in (0, 90))
        fakes.write_lines(omniglot / f"splits/vinyals/{split}.txt", *lines)
    assert alphabets(Omniglot(str(omniglot))) == [{name} for name in lists.values()]
    fakes.write_lines(omniglot / "splits/vinyals/test.txt", "Hebrew/character01/rot180")
    with pytest.raises(HeatboxError, match="Hebrew/character01 is in another split"):
        get_class_split(Omniglot(str(omniglot)))


@requires_shared_data
def test_the_built_in_vinyals_split_is_the_published_one(tmp_path):
    for archive in (SHARED_DIRECTORY / "data/omniglot").glob("*.zip"):
        (tmp_path / archive.name).symlink_to(archive)
    for split, side in get_class_split(Omniglot(str(tmp_path))).items():
        lines = (SHARED_DIRECTORY / f"data/omniglot/splits/vinyals/{split}.txt").read_text().split()
        assert side == {line.rpartition("/")[0] for line in lines}


def test_dihedral_classes_stay_in_their_characters_split(omniglot):
    data = Omniglot(str(omniglot), mirrors=True, **SMALL)
    data.setup("fit")
    data.setup("test")
    for split, poses in zip(SPLITS, (8, 4, 4), strict=True):
        names = {data.classes.names[sample.labels[0]] for sample in data.samples[split]}
        assert {name.rpartition("/")[0] for name in names} == get_class_split(data)[split]
        assert len(names) == poses * len(get_class_split(data)[split])
    samples = data.samples["train"][:8]
    files = BatchDataset(samples[:1], data.classes, Preprocessing(64))
    images = GlyphDataset(samples, files, 0, 0)[BatchRequest(list(range(8)))].images[:, 0].numpy()
    original = np.asarray(Image.open(samples[0].path).convert("L"))
    for pose, image in enumerate(images):
        assert (image == np.rot90(original, pose)[:, :: -1 if pose > 3 else 1]).all()
        assert (image == np.asarray(data.load_image("train", pose, 64))[..., 0]).all()
    warped = GlyphDataset(samples, files, 1, 0)
    one, again, later = (warped[BatchRequest([0, 0], serial)].images for serial in (5, 5, 6))
    assert torch.equal(one, again)
    assert not torch.equal(one, later)
    assert not torch.equal(*one)


def test_episodes_do_not_depend_on_the_order_of_listings(omniglot, monkeypatch):
    def drawn():
        data = Omniglot(str(omniglot), **SMALL)
        data.setup("test")
        episodes = data.sample_episodes("test")["2way_1shot"][:20]
        return [[data.samples["test"][p] for p in episode.indices] for episode in episodes]

    expected, glob, listdir = drawn(), Path.glob, os.listdir
    monkeypatch.setattr(Path, "glob", lambda *given: reversed(list(glob(*given))))
    monkeypatch.setattr(os, "listdir", lambda path: listdir(path)[::-1])
    assert drawn() == expected


def test_fit_reads_no_test_image_and_test_takes_no_trained_class(omniglot, tmp_path):
    for path in omniglot.rglob("Kannada/*/*.png"):
        path.write_text("unreadable")
    fit = ("fit", "--config", "relation/omniglot_quick", *QUICK, "--data.root", omniglot)
    run_command(*fit, "--run_dir", tmp_path / "run")
    assert "Kannada" in run_expecting_error("test", "--run_dir", tmp_path / "run")
    for index, path in enumerate(omniglot.rglob("Kannada/*/*.png")):
        write_glyph(path, (path.parent.name,), index)
    message = run_expecting_error("test", "--run_dir", tmp_path / "run", "--data.split", "lake")
    assert "was trained on" in message
    assert "Angelic/character01" in message


def test_lakes_runs_are_scored_by_their_lists(omniglot, tmp_path):
    for run in ("run01", "run02"):
        lines = []
        for item, example in enumerate([2, 0, 3, 1]):
            write_glyph(
                omniglot / f"all_runs/{run}/training/class0{example}.png", (run, example), 0
            )
            write_glyph(omniglot / f"all_runs/{run}/test/item0{item}.png", (run, example), 0)
            # The second run's list swaps two answers, so a perfect model gets half of it right.
            listed = {0: 1, 1: 0}.get(example, example) if run == "run02" else example
            lines.append(f"{run}/test/item0{item}.png {run}/training/class0{listed}.png")
        fakes.write_lines(omniglot / f"all_runs/{run}/class_labels.txt", *lines)
    fit = ("fit", "--config", "relation/omniglot_quick", *QUICK, "--model.metric", "cosine")
    for split, name in (("lake", "lake_runs"), ("vinyals", "lake_runs_partly_seen")):
        run_command(
            *fit, "--data.root", omniglot, "--data.split", split, "--run_dir", tmp_path / split
        )
        run_command("test", "--run_dir", tmp_path / split)
        assert read_metrics(tmp_path / split)[f"test/accuracy_{name}"] == 0.75


def test_directory_classes_split_by_fraction_name_or_layout(tmp_path):
    root = write_photos(tmp_path / "flat", "abcdefghij")
    made = get_class_split(FolderEpisodes(str(root), **SMALL))
    assert [len(side) for side in made.values()] == [6, 2, 2]
    assert set().union(*made.values()) == set("abcdefghij")
    listing = fakes.write_lines(tmp_path / "test.txt", "class", "", "A, c\r")
    named = FolderEpisodes(str(root), val_classes=["j", "i"], test_classes=str(listing), **SMALL)
    assert get_class_split(named) == {"train": set("bdefgh"), "val": set("ij"), "test": set("ac")}
    for split, names in zip(SPLITS, ("abc", "de", "fg"), strict=True):
        write_photos(tmp_path / "given" / split, names)
    own = get_class_split(FolderEpisodes(str(tmp_path / "given"), **SMALL))
    assert own == {"train": set("abc"), "val": set("de"), "test": set("fg")}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--data.test_classes", "[c, few]"), "the test class 'few' has 2"),
        (("--data.test_classes", "[c, d]", "--data.shots", 2), "the train class 'few' has 2"),
        (("--data.test_classes", "[few]"), "needs 2 classes, and the test split has 1: 'few'"),
        (("--data.test_classes", "[a, c]"), "'a' is in val_classes and test_classes"),
        (("--data.test_classes", "[c, fev]"), "no class 'fev'. Did you mean few?"),
        (("--data.test_classes", "[c, d]", "--data.ways", 5), "the train split has 4"),
        (("--data.test_classes", "[c, d]"), "the train class 'same' has 1"),
    ],
)
def test_insufficient_data_is_rejected_before_training(options, expected, tmp_path):
    root = write_photos(write_photos(tmp_path / "data", "abcdef"), ["few"], 2)
    fakes.write_random_image(root / "few/1.png", seed=99)
    fakes.write_random_image(root / "few/0.png", seed=98)
    for index in range(4):
        fakes.write_random_image(root / f"same/{index}.png", seed=100)
    common = ("--data.root", root, "--data.val_classes", "[a, b]", "--run_dir", tmp_path / "run")
    assert expected in run_expecting_error(*PHOTOS, *common, *options)
    assert not (tmp_path / "run").exists()


def test_frozen_backbone_encodes_each_image_once(tmp_path, cache, monkeypatch):
    root, counts, forward = write_photos(tmp_path / "data", "abcdefgh"), [], Backbone.forward

    def counted(backbone, images):
        counts.append(int(images.flatten(1).any(1).sum()))  # a blank one measures the features
        return forward(backbone, images)

    monkeypatch.setattr(Backbone, "forward", counted)
    run_command(
        *PHOTOS, "--data.root", root, "--data.epoch_episodes", 30, "--run_dir", tmp_path / "run"
    )
    assert sum(counts) == 6 * 4


def test_cubs_default_split_takes_all_images_of_a_class(tmp_path):
    data = CUBEpisodes(str(fakes.write_cub(tmp_path)), val_classes=0, test_classes=["5"])
    assert get_class_split(data)["test"] == {"005.Crested_Auklet"}
    assert len(data.catalog.samples("test")) == 12
    assert get_class_split(CUBEpisodes(str(tmp_path), test_classes=["005"]))["val"] == {
        "002.Blue_Jay"
    }
    with pytest.raises(HeatboxError, match="Quote numbers"):
        get_class_split(CUBEpisodes(str(tmp_path), test_classes=[5]))


def test_validation_classes_are_rejected_as_test_classes(tmp_path):
    root, run = write_photos(tmp_path / "data", "abcdefgh"), ("--run_dir", tmp_path / "run")
    shutil.copy(root / "a/0.png", root / "h/copy.png")
    classes = {"val_classes": ["e", "f"], "test_classes": ["g", "h"]}
    assert len(FolderEpisodes(str(root), **classes).catalog.samples("test")) == 8
    run_command(
        *PHOTOS, "--data.root", root, *(f"--data.{k}={v}" for k, v in classes.items()), *run
    )
    swapped = ("--data.val_classes", "[g, h]", "--data.test_classes", "[e, f]")
    assert "was validated on 8 of these 8 test images" in run_expecting_error(
        "test", *run, *swapped
    )
    for index, path in enumerate(root.glob("[ef]/*.png")):  # new images of the same classes
        fakes.write_random_image(path, seed=1000 + index)
    assert "validated on the class 'e'" in run_expecting_error("test", *run, *swapped)


def test_localizer_rejects_episode_data(tmp_path):
    data = ("--data", "datamodules.FolderEpisodes", "--data.root", write_photos(tmp_path, "abcdef"))
    small = [f"--data.{name}={value}" for name, value in SMALL.items()]
    assert "holds whole classes out" in run_expecting_error(
        "fit", "--model", "lightning_modules.CAM", *data, *small
    )


def test_mini_imagenet_counts_a_synsets_files_by_number(tmp_path):
    for split, key in zip(SPLITS, fakes.SYNSETS, strict=True):
        for number in (9, 10, 100):
            fakes.write_random_image(tmp_path / f"train/{key}/{key}_{number}.JPEG")
        rows = (f"{key}{index:08d}.jpg,{key}" for index in (1, 3))
        fakes.write_lines(tmp_path / f"{split}.csv", "filename,label", *rows)
    samples = MiniImageNet(str(tmp_path)).catalog.samples("val")
    assert [Path(s.path).name for s in samples] == ["n02102040_9.JPEG", "n02102040_100.JPEG"]
    (tmp_path / "images").mkdir()
    samples = MiniImageNet(str(tmp_path)).catalog.samples("val")
    assert samples[0].path == str(tmp_path / "images/n0210204000000001.jpg")
