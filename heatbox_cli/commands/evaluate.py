"""`heatbox validate` and `heatbox test`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Literal

from heatbox_cli import startup
from heatbox_cli.runs.run_directory import RunDirectory


def validate(arguments: list[str]) -> None:
    _run_evaluation("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    _run_evaluation("test", "test", arguments)


def add_trust_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust_code",
        action="store_true",
        help="import the code that the run's config.yaml names, now and in later commands",
    )


def _run_evaluation(command: str, split: Literal["val", "test"], arguments: list[str]) -> None:
    parser = ArgumentParser(
        f"heatbox {command}",
        description=f"Evaluate a run on its {split} split. Options of `fit` override the run's.",
        allow_abbrev=False,
    )
    parser.add_argument("--run_dir", required=True, type=Path, metavar="RUN")
    parser.add_argument("--ckpt_path", type=Path, help="by default RUN/checkpoints/best.ckpt")
    parser.add_argument(
        "--save",
        choices=["maps", "detections"],
        help=f"write RUN/{split}/: heatmaps for `heatbox score`, or detections as VOC result files",
    )
    add_trust_argument(parser)
    options, overrides = parser.parse_known_args(arguments)
    run = RunDirectory.open_existing(options.run_dir)

    with startup.freeze_gc():
        from heatbox_cli.training.runner import evaluate_run

    evaluate_run(
        run, command, split, overrides, options.ckpt_path, options.save, options.trust_code
    )
