"""The saved workspace refers only to keys that real runs log."""

import json
import re

from tests.helpers import fakes
from tests.helpers.commands import FEW_GLYPHS, FEW_SCENES, MINIMAL_SCENES
from tests.helpers.wandb_fixtures import run_heatbox

SMALL_BACKBONE = ("--model.backbone", "test_resnet", "--model.pretrained", "false")
DETECTION = (
    "--config", "rcnn/scenes", *SMALL_BACKBONE, *FEW_SCENES, "--model.cut", 1,
    "--model.image_size", 48, "--model.proposals", 20, "--model.search_size", 64,
    "--model.width", 16, "--stages.finetune.trainer.max_epochs", 1,
    "--stages.finetune.data.epoch_images", 0,
)  # fmt: skip
FEW_SHOT = (
    "--config", "relation/glyphs", *FEW_GLYPHS, "--data.epoch_episodes", 2,
    "--data.val_episodes", 2, "--data.test_episodes", 2,
)  # fmt: skip
# These need multi-label data and questions.
UNCHECKED_METRICS = {"label_ap", "vqa_accuracy"}


def get_zero_shot_arguments(root):
    for label in range(10):
        for index in range(10):
            fakes.write_random_image(root / f"images/c{label}/{index}.jpg", seed=10 * label + index)
    rows = (f"c{label},{label},{label % 3}" for label in range(10))
    return (
        "--config", "relation/folder_zero_shot", *SMALL_BACKBONE, "--model.image_size", 32,
        "--data.root", root / "images", "--data.epoch_images", 0, "--data.batch_size", 16,
        "--data.attributes", fakes.write_lines(root / "attributes.csv", "class,size,shade", *rows),
    )  # fmt: skip


def test_workspace_matches_logged_keys(server, tmp_path, capsys):
    recipes = {
        "Validation": MINIMAL_SCENES,
        "Detection": DETECTION,
        "Few-shot": FEW_SHOT,
        "Zero-shot": get_zero_shot_arguments(tmp_path),
    }
    for section, recipe in recipes.items():
        options = ("--trainer.accelerator", "cpu", "--pictures.count", 2, "--report.pictured", 1)
        options += ("--run_dir", tmp_path / section)
        run_heatbox("fit", *recipe, "--trainer.max_epochs", 1, *options, WANDB_PROJECT="all")
        run_heatbox("test", *options, WANDB_PROJECT="all")
    run_heatbox("workspace", "--entity", "tester", "--project", "all")
    assert f"{server.url}/tester/all?nw=" in capsys.readouterr().out
    runs = {run.attributes["displayName"]: run for run in server.runs.values()}
    (view,) = server.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    panels = {section["name"]: section["panels"] for section in sections if section["panels"]}

    plots = [
        panel["config"]["columns"] for panel in panels.pop("Sweeps") if "columns" in panel["config"]
    ]
    for run, columns in zip([*runs.values(), runs["Validation"]], plots, strict=True):
        accessors = {f"config:{key}.value" for key in run.config}
        accessors |= {f"summary:{key}" for key in run.summary}
        assert {column["accessor"] for column in columns} <= accessors

    for section, content in panels.items():
        keys = set(re.findall(r'"((?:val|test|train|speed)/\w+)"', json.dumps(content)))
        missing_keys = keys - runs.get(section, runs["Validation"]).summary.keys()
        assert keys
        assert {key.partition("/")[2] for key in missing_keys} <= UNCHECKED_METRICS
    (pattern,) = filter(None, (panel["config"].get("metricRegex") for panel in panels["Few-shot"]))
    assert sum(bool(re.search(pattern, key)) for key in runs["Few-shot"].summary) == 4
    assert "finetune/train/loss" in runs["Detection"].summary
