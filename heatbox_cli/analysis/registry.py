"""Every analysis and its options. Imports no large library, since `--help` reads it."""

from argparse import ArgumentTypeError
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple


class Option:
    """The flag `--name`, whose value the analysis function receives as `parameter`."""

    def __init__(self, name: str, parameter: str, description: str, **kwargs: Any) -> None:
        self.name, self.parameter = name, parameter
        self.argparse_kwargs: dict[str, Any] = {"type": int, "help": description} | kwargs


class Analysis(NamedTuple):
    """The function `analyze_NAME(inputs, **parameters)` in `heatbox.analyses.<module>`.

    Attributes:
        is_single_run: Whether `inputs` is `RunInputs`. Otherwise it is `ModelInputs`, to which the
            next two apply.
        default_image_count: The default of `--images`. None selects the whole split.
        has_common_size: If false, each model uses its own preprocessing, and there is no `--size`.
    """

    module: str
    summary: str
    options: Sequence[Option] = ()
    is_single_run: bool = False
    default_image_count: int | None = None
    has_common_size: bool = True


def parse_positive_int(text: str, maximum: int | None = None) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= (maximum or int(text)):
        limit = f" up to {maximum}" if maximum else ""
        raise ArgumentTypeError(f"must be a positive integer{limit}, got {text}")
    return int(text)


def _count_option(name: str, parameter: str, text: str, default: int, maximum: int) -> Option:
    parse = partial(parse_positive_int, maximum=maximum)
    return Option(name, parameter, text, type=parse, default=default, metavar="N")


ANALYSES = {
    "scrambling": Analysis(
        "scrambling",
        "accuracy on shuffled tiles and on synthesized textures",
        [
            Option("tiles", "tile_counts", "tiles per side", nargs="+", default=[2, 4, 8]),
            Option("steps", "step_count", "texture synthesis steps; 0 disables it", default=100),
            Option("vgg", "vgg", "timm model for Gram matrices", type=str, default="vgg16.tv_in1k"),
            Option("vgg_weights", "vgg_weights", "default: pretrained", type=str, metavar="FILE"),
        ],
        default_image_count=30,
    ),
    "interaction": Analysis(
        "interaction",
        "the joint effect of masks against the sum of their individual effects",
        [
            Option("cells", "cell_sizes", "cell sizes; default: 8, 16, ... that fit", nargs="+"),
            Option("masks", "max_cell_count", "maximum masked cells per image", default=16),
        ],
        default_image_count=50,
    ),
    "errors": Analysis(
        "error_distribution",
        "per-class accuracy of the first model against the others",
        [Option("top", "top_k", "use top-K accuracy", default=1, metavar="K")],
        has_common_size=False,
    ),
    "sensitivity": Analysis(
        "sensitivity",
        "class probability as the cells that a heatmap ranks highest are masked",
        [
            Option("share", "fraction", "fraction of cells to mask", type=float, default=0.128),
            Option("steps", "step_count", "integrated gradients steps", default=16),
        ],
        default_image_count=30,
    ),
    "patches": Analysis(
        "patches",
        "each class's highest-scoring patches, for a BagNet or a bag of features",
        [Option("count", "patch_count", "patches per class and source", default=8)],
        has_common_size=False,
    ),
    "evidence": Analysis("signed_maps", "a BagNet's per-pixel evidence", default_image_count=8),
    "units": Analysis(
        "units",
        "the units with the highest weight for a class, and the regions that activate them",
        [
            Option("classes", "class_names", "default: first 4", type=str, nargs="+", default=[]),
            _count_option("units", "unit_count", "units per class", 3, 2000),
            _count_option("count", "image_count", "images per unit", 8, 32),
        ],
        is_single_run=True,
    ),
    "crops": Analysis(
        "crops",
        "accuracy on whole images, on predicted boxes and on ground truth boxes",
        [Option("cost", "cost", "the SVMs' C; default: the probe's", type=float)],
        is_single_run=True,
    ),
    "objects": Analysis(
        "informative_objects",
        "the annotated objects that each class's heatmaps cover",
        [_count_option("count", "object_count", "objects shown per class", 6, 2000)],
        is_single_run=True,
    ),
    "false_positives": Analysis(
        "false_positives",
        "a detector's false positives, by error type",
        [Option("similar", "groups", "class groups as A,B; default: VOC's", type=str, nargs="+")],
        is_single_run=True,
    ),
    "proposals": Analysis("proposal_recall", "a detector's proposal recall", is_single_run=True),
    "segmentation": Analysis(
        "segmentation",
        "the mean IoU of masks from a detector's scored regions",
        [_count_option("regions", "region_count", "regions per image", 300, 2000)],
        is_single_run=True,
    ),
}
