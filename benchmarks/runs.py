"""Logging overhead, and the time of ten sweep trials against one run, from an empty cache."""

import os
import re
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from pytorch_lightning.profilers import SimpleProfiler

from benchmarks.common import describe_hardware, measure_seconds, run_heatbox
from benchmarks.training import generate_dataset
from callbacks import MetricProgressBar, ReportLogger, TrainingMonitor, VisualizationLogger
from heatbox_cli.config.recipes import find_config

# The profiler names a callback's hooks "[Callback]STATE_KEY.HOOK". "Curves" is `HistoryWriter`'s.
_LOGGING_ACTIONS = (
    "[Callback]Curves.",
    *(
        f"[Callback]{callback.__qualname__}."
        for callback in (MetricProgressBar, ReportLogger, TrainingMonitor, VisualizationLogger)
    ),
)


class LoggingProfiler(SimpleProfiler):
    """Times the logging callbacks, whose cost is below the variance between two whole runs."""

    def describe(self) -> None:
        totals = {action: sum(times) for action, times in self.recorded_durations.items()}
        logging_seconds = sum(
            t for action, t in totals.items() if action.startswith(_LOGGING_ACTIONS)
        )
        if self._stage == "fit":
            training_seconds = totals["run_training_epoch"]
            print(
                f"Logging: {logging_seconds:.2f} s of {training_seconds:.1f} s of epochs, "
                f"{logging_seconds / training_seconds:.1%}."
            )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, help="a CUB_200_2011 directory; default: synthetic")
    parser.add_argument("--images", type=int, default=1500, help="synthetic image count")
    options = parser.parse_args()
    print(describe_hardware())
    with TemporaryDirectory() as name:
        directory = Path(name)
        root = options.root or generate_dataset(directory / "data", options.images)
        profiler_options = ("--trainer.profiler", "benchmarks.runs.LoggingProfiler")
        times = {}
        for recipe, data in (("cam/scenes", ()), ("cam/cub_quick", ("--data.root", root))):
            fit_arguments = (
                "fit",
                f"--config={recipe}",
                *data,
                *profiler_options,
                f"--run_dir={directory / recipe}",
            )
            start = time.perf_counter()
            output = run_heatbox(*fit_arguments, cache=directory / "cold")
            times[recipe] = time.perf_counter() - start
            print(recipe, re.findall(r"Logging: .*%\.", output)[0], flush=True)
        sweep = yaml.safe_load(find_config("sweeps/cam_cub").read_text())
        del sweep["early_terminate"]  # no trial is pruned
        (directory / "sweep.yaml").write_text(yaml.safe_dump(sweep))
        os.environ["CUB_ROOT"] = str(root)
        command = (
            "sweep",
            directory / "sweep.yaml",
            "--count=10",
            "--run_dir",
            directory / "sweep",
        )
        sweep_seconds = measure_seconds(lambda: run_heatbox(*command, cache=directory / "empty"))
        run_seconds = times["cam/cub_quick"]
        print(
            f"From an empty cache, ten trials {sweep_seconds:.0f} s, one run {run_seconds:.0f} s: "
            f"{sweep_seconds / run_seconds:.2f}x."
        )


if __name__ == "__main__":
    main()
