"""The entry point. Only the selected command's module is imported, so that help is fast."""

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module

from heatbox.errors import format_suggestion
from heatbox_cli.startup import handle_errors_and_signals

# Each command's module in `commands`, which has a function of the command's name, and its help.
COMMANDS = {
    "fit": ("fit", "train a recipe, or resume its run"),
    "validate": ("evaluate", "evaluate a run on its validation split"),
    "test": ("evaluate", "evaluate a run on its test split"),
    "predict": ("predict", "predict classes and bounding boxes for images"),
    "score": ("score", "evaluate any method's saved heatmaps"),
    "sweep": ("sweep", "search hyperparameters, with no server"),
    "compare": ("compare", "compare runs in a table and an HTML report"),
    "analyze": ("analyze", "analyze what models rely on, and where they fail"),
    "workspace": ("workspace", "save a preconfigured workspace in a W&B project"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command.

    Args:
        arguments: By default the process's own, and SIGTERM then ends the process by that signal
            after cleanup. A caller that passes arguments gets `Terminated` raised instead.
    """
    is_process_entry = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    listing = "\n".join(f"  {name:11}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = ArgumentParser(
        "heatbox",
        usage="heatbox COMMAND [--help] ...",
        description=f"Weakly supervised object localization.\n\ncommands:\n{listing}",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", metavar="COMMAND", help="one of the above")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    if command not in COMMANDS:
        parser.error(f"there is no command {command}.{format_suggestion(command, COMMANDS)}")
    with handle_errors_and_signals(is_process_entry):
        module = import_module(f"heatbox_cli.commands.{COMMANDS[command][0]}")
        getattr(module, command)(arguments[1:])
