"""`heatbox analyze`."""

from argparse import ArgumentParser
from pathlib import Path

from heatbox_cli import startup
from heatbox_cli.analysis.registry import ANALYSES, Analysis, parse_positive_int
from heatbox_cli.commands.evaluate import add_trust_argument


def analyze(arguments: list[str]) -> None:
    parser = ArgumentParser("heatbox analyze", description="Analyze classifiers, or one run.")
    subparsers = parser.add_subparsers(dest="name", required=True, metavar="NAME")
    for name, analysis in ANALYSES.items():
        subparser = subparsers.add_parser(name, help=analysis.summary, allow_abbrev=False)
        _add_arguments(subparser, analysis)
    options, overrides = parser.parse_known_args(arguments)
    if not ANALYSES[options.name].is_single_run:
        options.models = list(dict.fromkeys(options.run_dir + options.models))
        if not options.models:
            message = "a MODEL is required: a run, a checkpoint, a timm name or bagnet33"
            subparsers.choices[options.name].error(message)

    with startup.freeze_gc():
        from heatbox_cli.analysis.runner import run_analysis

    run_analysis(options, overrides)


def _add_arguments(parser: ArgumentParser, analysis: Analysis) -> None:
    add = parser.add_argument
    if analysis.is_single_run:
        data_help = "Options of `fit`, such as --data.root, override the run's."
        add("--run_dir", required=True, type=Path, metavar="RUN")
        add("--out", type=Path, metavar="DIR", help="default: RUN/analyses")
    else:
        data_help = (
            "The dataset is the first run's, or else ImageNet. "
            "--config RECIPE and --data.root DIR, after the models, select another."
        )
        add("models", metavar="MODEL", nargs="*", help="runs, checkpoints or timm names")
        add("--run_dir", action="append", default=[], metavar="RUN", help="a MODEL")
        add("--out", type=Path, default=Path("analyses"), metavar="DIR")
        count = analysis.default_image_count
        add("--images", type=parse_positive_int, default=count, help=f"default: {count or 'all'}")
        if analysis.has_common_size:
            add("--size", type=parse_positive_int, help="image size; default: the largest model's")
        add("--seed", type=int, default=0)
    parser.description = f"Shows {analysis.summary}. {data_help}"
    add("--split", choices=["val", "test"], default="test")
    add_trust_argument(parser)
    for option in analysis.options:
        add(f"--{option.name}", **option.argparse_kwargs)
