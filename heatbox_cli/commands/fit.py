"""`heatbox fit`."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from textwrap import fill

from heatbox.errors import HeatboxError
from heatbox_cli import startup
from heatbox_cli.config.recipes import find_configs, list_recipes
from heatbox_cli.sweeps.agent import adapt_agent_arguments

_FIT_USAGE = "heatbox fit --config RECIPE [--data.root DIR] [--run_dir RUN] [OPTION...]"
_FIT_HELP = """\
Train a recipe, or resume it. Any of its settings is an OPTION, such as --model.lr 0.01.

  heatbox fit --config RECIPE --print_config     every option, with its value
  heatbox fit --config RECIPE --help             the trainer's and the callbacks' options
  heatbox fit --model.help lightning_modules.CAM
  heatbox fit --data.help datamodules.Folder

"""


def fit(arguments: list[str]) -> None:
    if startup.is_agent_trial():
        arguments = adapt_agent_arguments(arguments)
    parser = ArgumentParser(
        "heatbox fit",
        _FIT_USAGE,
        _FIT_HELP + fill(f"RECIPE is a YAML file, or one of {', '.join(list_recipes())}.", 96),
        formatter_class=RawDescriptionHelpFormatter,
        add_help=arguments in (["--help"], ["-h"]),
        allow_abbrev=False,
    )
    parser.add_argument("--run_dir", type=Path, metavar="RUN", help="default: a new one in runs/")
    options, overrides = parser.parse_known_args(arguments)
    overrides, configs = find_configs(overrides)
    standalone_flags = ("--model", "--data.help", "--help", "-h", "--config")
    if not configs and not any(token.startswith(standalone_flags) for token in overrides):
        raise HeatboxError("fit needs --config RECIPE, such as cam/scenes: --help lists them all")
    name = f"{configs[0].resolve().parent.name}-{configs[0].stem}" if configs else "run"

    with startup.freeze_gc():
        from heatbox_cli.training.runner import fit_run

    fit_run(overrides, options.run_dir, name)
