"""`heatbox sweep`: runs a W&B sweep file without a server."""

from argparse import ArgumentParser
from pathlib import Path

from heatbox_cli import startup
from heatbox_cli.commands.fit import fit
from heatbox_cli.config.recipes import find_config


def sweep(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "heatbox sweep",
        description="Run or resume a W&B sweep locally. Other options go to each trial's fit.",
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="SWEEP.yaml", help="a path, or a name: sweeps/cam_scenes")
    parser.add_argument("--count", type=int, metavar="N", help="total trials, with earlier ones")
    parser.add_argument("--run_dir", type=Path, metavar="DIR", help="by default runs/sweep-NAME")
    options, overrides = parser.parse_known_args(arguments)
    if options.count is not None and options.count < 1:
        parser.error(f"--count must be at least 1, got {options.count}")

    with startup.freeze_gc():
        from heatbox_cli.sweeps.config import read_sweep_config
        from heatbox_cli.sweeps.runner import Sweep

    file = find_config(options.file)
    directory = options.run_dir or Path("runs") / f"sweep-{file.stem}"
    Sweep(read_sweep_config(file, overrides), directory, fit).run(options.count)
