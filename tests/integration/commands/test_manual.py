"""Runs the documentation's examples verbatim, and checks its links."""

import re
import shlex
import shutil
import sys

import numpy as np
import pytest

from heatbox.data.synthetic.scenes import ScenesCatalog
from heatbox.io.images import read_single_channel
from heatbox.maps import resize_mask_to_grid
from tests.helpers import fakes
from tests.helpers.commands import MOBILENET, ROOT, read_metrics, require_download, run_subprocess

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, *languages):
    matches = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return [code for language, code in matches if language in languages]


def test_extension_guide_adds_method_and_dataset(tmp_path):
    require_download(MOBILENET)
    for code in read_code_blocks("extending.md", "python", "yaml"):
        fakes.write_lines(tmp_path / code.split()[1], code)
    scenes = ScenesCatalog({"train": 240, "test": 41})
    for split in scenes.counts:
        for sample in scenes.samples(split):
            name = f"{scenes.classes.names[sample.labels[0]]}-{sample.id}.png"
            shutil.copy(sample.path, fakes.write_lines(tmp_path / "photos" / split / name))
    for line in read_code_blocks("extending.md", "sh")[0].splitlines():
        run_subprocess(*shlex.split(line)[1:], "--trainer.logger", "false", cwd=tmp_path)
    assert read_metrics(tmp_path / "runs/soft")["test/top1"] > 0.7
    script = (
        "import sys, heatbox, soft_peak\n"
        "for result in heatbox.load('runs/soft')(sys.argv[1:]):\n"
        "    print(result.found[0].heatmap.scores.argmax())"
    )
    test_samples = scenes.samples("test")
    paths = [sample.path for sample in test_samples]
    output = run_subprocess("-c", script, *paths, program=[sys.executable], cwd=tmp_path)
    peaks = zip(map(int, output.split()), test_samples, strict=True)
    peak_hits = [
        resize_mask_to_grid(read_single_channel(sample.mask)).flat[peak] > 0
        for peak, sample in peaks
    ]
    assert np.mean(peak_hits) > 0.7  # objects cover about 1/7 of an image


def test_python_example_predicts(trained, tmp_path, monkeypatch):
    shutil.copytree(trained / "checkpoints", tmp_path / "runs/demo/checkpoints")
    for name in ("photo", "a", "b"):
        fakes.write_random_image(tmp_path / f"{name}.jpg")
    monkeypatch.chdir(tmp_path)
    exec(read_code_blocks("python.md", "python")[0], namespace := {})
    assert [len(result.objects) for result in namespace["results"]] == [3, 3]
    assert (tmp_path / "evidence.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
