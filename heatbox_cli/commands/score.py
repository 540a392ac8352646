"""`heatbox score`."""

import json
from argparse import ArgumentParser
from pathlib import Path

from heatbox.utils import process
from heatbox_cli import startup


def score(arguments: list[str]) -> None:
    parser = ArgumentParser("heatbox score", description="Evaluate any method's heatmaps.")
    for name, required, help_text in (
        ("--maps", True, "ID.npy or ID.png for each image"),
        ("--metadata", True, "image_ids.txt, image_sizes.txt and localization.txt"),
        ("--masks", False, "the masks that the metadata lists, for PxAP"),
    ):
        parser.add_argument(name, required=required, type=Path, metavar="DIR", help=help_text)
    options = parser.parse_args(arguments)

    with startup.freeze_gc():
        from heatbox.scoring import score_maps

    process.configure_allocator()
    print(json.dumps(score_maps(options.maps, options.metadata, options.masks), indent=2))
