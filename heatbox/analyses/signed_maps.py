"""BagNets' per-pixel evidence, overlaid on the images."""

from statistics import fmean
from typing import Any

from heatbox.analyses.inputs import ModelInputs
from heatbox.analyses.result import AnalysisResult, to_pil_image
from heatbox.errors import HeatboxError
from heatbox.evidence import Evidence, signed_overlay
from heatbox.networks import BagNetwork
from heatbox.networks.base import resize_images
from heatbox.visualization import drawing


def analyze_evidence(inputs: ModelInputs) -> AnalysisResult:
    """Draw each image beside every model's evidence for the ground truth class."""
    models, images, _ = inputs
    evidences, tiles = [], []
    for model in models:
        if not isinstance(model.network, BagNetwork):
            raise HeatboxError(f"analyze evidence needs a BagNet, got {model.name}")
        evidences.append(Evidence(model.network))
    fractions: dict[str, list[float]] = {model.name: [] for model in models}
    for pixels, label in zip(images.iterate_batches(1), images.labels.tolist(), strict=True):
        image, overlays = to_pil_image(pixels[0]).resize((256, 256)), []
        for model, evidence in zip(models, evidences, strict=True):
            resized = to_pil_image(resize_images(pixels, model.size)[0])
            logits = evidence.pixels(resized, model.class_indices[label])
            fractions[model.name].append(float((logits > 0).mean()))
            overlays.append(signed_overlay(image, logits))
            drawing.draw_text(overlays[-1], model.name, (0, 0), "black")
        drawing.draw_text(image, images.classes.names[label], (0, 0), "black")
        tiles.append(drawing.make_grid([image, *overlays], 0, len(models) + 1))
    table: list[list[Any]] = [["model", "fraction of pixels with positive evidence"]]
    table += [[name, fmean(values)] for name, values in fractions.items()]
    visualizations = {"images": drawing.make_grid(tiles)}
    return AnalysisResult({"positive_share": fractions}, table, visualizations=visualizations)
