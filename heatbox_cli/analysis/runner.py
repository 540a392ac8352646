"""Runs an analysis, and prints, writes and logs its result."""

from argparse import Namespace
from importlib import import_module
from pathlib import Path

from heatbox.analyses.inputs import ModelInputs, RunInputs
from heatbox.analyses.result import AnalysisResult
from heatbox_cli.analysis import writer
from heatbox_cli.analysis.models import load_model_inputs
from heatbox_cli.analysis.registry import ANALYSES
from heatbox_cli.analysis.single_run import load_run_inputs
from heatbox_cli.runs.run_directory import RunDirectory
from heatbox_cli.tracking.wandb_run import track_analysis


def run_analysis(options: Namespace, overrides: list[str]) -> None:
    """Run the analysis `options.name`. `overrides` are options of `fit`, such as `--data.root`."""
    name, analysis = options.name, ANALYSES[options.name]
    settings = {k: v for k, v in vars(options).items() if k not in ("out", "run_dir", "trust_code")}
    inputs: RunInputs | ModelInputs
    if analysis.is_single_run:
        runs = [RunDirectory.open_existing(options.run_dir)]
        cli, inputs = load_run_inputs(runs[0], options, overrides)
        samples = inputs.data.samples[options.split]
        settings |= {"run": str(runs[0].path), "overrides": overrides}
    else:
        runs = [*filter(None, map(RunDirectory.find_for_model, map(Path, options.models)))]
        cli, inputs = load_model_inputs(runs, options, overrides)
        samples = inputs.images.samples
        settings |= {"images": len(samples), "model_sizes": [model.size for model in inputs.models]}
        if analysis.has_common_size:
            settings["size"] = inputs.images.preprocessing.size
        options.out.mkdir(parents=True, exist_ok=True)

    analyze = getattr(import_module(f"heatbox.analyses.{analysis.module}"), f"analyze_{name}")
    parameters = {option.parameter: settings[option.name] for option in analysis.options}
    result: AnalysisResult = analyze(inputs, **parameters)

    writer.print_result(result)
    stem = (options.out or runs[0].path / "analyses") / name
    metadata = {"settings": settings, "images": [sample.id for sample in samples]}
    paths = writer.write_result(result, stem, metadata)
    with track_analysis(cli.trainer, cli.resolved, runs, overrides, stem, settings) as experiment:
        if experiment is not None:
            panels = writer.build_panels(result, paths)
            experiment.log({f"{name}/{key}": panel for key, panel in panels.items()})
    print(f"{len(samples)} {options.split} image(s): {', '.join(map(str, paths))}")
