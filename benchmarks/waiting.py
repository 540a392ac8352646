"""The fraction of training time spent waiting for data, for each method's synthetic recipe."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from pytorch_lightning import Callback

from benchmarks.common import describe_hardware, run_heatbox
from callbacks import TrainingMonitor
from heatbox_cli.config.recipes import list_recipes

SYNTHETIC_RECIPES = [name for name in list_recipes() if name.endswith(("/scenes", "/glyphs"))]


class Totals(Callback):
    """Prints the total over `fit` of the wait time that `speed/data_wait` logs per interval."""

    def on_fit_start(self, trainer, _) -> None:
        self.monitor = next(
            callback for callback in trainer.callbacks if isinstance(callback, TrainingMonitor)
        )

    def on_fit_end(self, *_) -> None:
        wait_seconds, training_seconds = (
            self.monitor.data_wait_seconds,
            self.monitor.training_seconds,
        )
        fraction = wait_seconds / training_seconds
        print(f"Waiting: {wait_seconds:.2f} s of {training_seconds:.1f} s, {fraction:.0%}.")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=SYNTHETIC_RECIPES, metavar="RECIPE")
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    print(describe_hardware())
    for recipe in options.recipes:
        sizes = {"train_images": options.images, "val_images": 4}
        if recipe.endswith("glyphs"):
            sizes = {"epoch_episodes": options.images // 10, "val_episodes": 1}
        arguments = [
            "fit",
            "--config",
            recipe,
            *(f"--data.{name}={n}" for name, n in sizes.items()),
        ]
        arguments += ["--trainer.callbacks+=benchmarks.waiting.Totals", "--trainer.logger=false"]
        with TemporaryDirectory() as directory:
            output = run_heatbox(*arguments, "--run_dir", f"{directory}/run", cache=Path(directory))
        print(f"{recipe}: {output.partition('Waiting: ')[2].splitlines()[0]}", flush=True)


if __name__ == "__main__":
    main()
