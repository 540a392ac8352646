import json
import re
import shutil
from collections import Counter

import pytest

from heatbox_cli.runs.run_directory import RunDirectory
from tests.helpers.commands import (
    MINIMAL_SCENES,
    read_metrics,
    read_wandb_records,
    run_command,
    run_expecting_error,
)


def read_table(run, name):
    (path,) = run.glob(f"wandb/offline-run-*/files/media/table/{name}_*.table.json")
    content = json.loads(path.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_wandb_tables_match_metrics(trained):
    scores, rows = read_metrics(trained), read_table(trained, "test/predictions")
    kinds = Counter(row["outcome"] for row in rows)
    assert kinds["correct"] / len(rows) == scores["test/top1_loc"]
    assert kinds["wrong class"] / len(rows) == pytest.approx(1 - scores["test/top1"])
    correct = [row["outcome"] == "correct" for row in rows]
    assert correct == sorted(correct)
    assert [row["picture"] is not None for row in rows] == [n < 24 for n in range(len(rows))]
    hits = sum(row["images"] * row["gt_known_loc"] for row in read_table(trained, "test/per_class"))
    assert hits / len(rows) == pytest.approx(scores["test/gt_known_loc"])
    curve = [
        r["lineVal"]
        for r in read_table(trained, "test/accuracy_by_threshold_table")
        if r["lineKey"] == "gt_known_loc"
    ]
    assert max(curve) == pytest.approx(scores["test/max_box_acc"], abs=0.05)


def test_summary_has_best_values(trained):
    summary = {}
    for record in read_wandb_records(trained, "summary"):
        summary |= record.get("update", {})
    assert summary["best/pxap"] == max(row["val/pxap"] for row in RunDirectory(trained).curves)
    assert summary["val/pxap"] == read_metrics(trained)["val/pxap"]
    assert summary["speed/images_per_second"] > 0 < summary["speed/data_wait"] < 1


def test_workspace_requires_login():
    assert "wandb login" in run_expecting_error("workspace", "--entity", "team")


def test_checkpoint_artifact_requires_log_model(trained, tmp_path):
    run_command("fit", *MINIMAL_SCENES, "--trainer.logger.log_model", "true", "--run_dir", tmp_path)
    kinds = [
        [record["type"] for record in read_wandb_records(run, "artifact")]
        for run in (trained, tmp_path)
    ]
    assert [types.count("model") for types in kinds] == [0, 1]


def test_compare_writes_self_contained_page_with_escaped_names(trained, tmp_path, capsys):
    markup_run = tmp_path / "<script>[bold]run"
    run_command("fit", *MINIMAL_SCENES, "--trainer.logger", "false", "--run_dir", markup_run)
    trained_copy = shutil.copytree(trained, tmp_path / "copy")
    capsys.readouterr()
    run_command("compare", trained_copy, markup_run, "--out", tmp_path / "page.html")
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert markup_run.name in printed
    assert re.search(rf"test/pxap\W+{100 * read_metrics(trained_copy)['test/pxap']:.1f}", printed)
    assert "<script" not in page
    assert "&lt;script&gt;[bold]run" in page
    assert "test_resnet" in page
    charts = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert charts
    for chart in charts:  # a line in each run's color, and tick labels as text
        assert all(text in chart for text in ("stroke: #0072b2", "stroke: #d55e00", "<text"))
    assert [source[:15] for source in re.findall(r'src="(.*?)"', page)] == ["data:image/jpeg"] * 3
    assert "not a run directory" in run_expecting_error("compare", trained_copy, tmp_path)
