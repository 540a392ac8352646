"""`heatbox compare`."""

from argparse import ArgumentParser
from pathlib import Path

from heatbox.io.atomic import write_text
from heatbox_cli.runs import tables
from heatbox_cli.runs.run_directory import RunDirectory


def compare(arguments: list[str]) -> None:
    parser = ArgumentParser("heatbox compare", description="Compare the metrics of runs.")
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default="comparison.html", help="default: %(default)s")
    options = parser.parse_intermixed_args(arguments)
    if options.out.suffix.lower() not in (".html", ".htm"):
        options.out /= "comparison.html"
    runs = [RunDirectory.open_existing(path) for path in dict.fromkeys(options.runs)]
    names, metrics = tables.get_run_names(runs), tables.build_metric_rows(runs)
    tables.print_table(["metric, %", *names], [[row.name, *row.cells] for row in metrics])

    from heatbox_cli.runs.html_report import render_comparison_page  # imports matplotlib

    page = render_comparison_page(runs, names, metrics, tables.find_differing_settings(runs))
    write_text(options.out, page)
    print(f"Curves, settings and visualizations: {options.out}")
