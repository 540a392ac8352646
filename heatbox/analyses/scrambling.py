"""Accuracy on images whose spatial layout is destroyed."""

from collections import defaultdict
from itertools import chain, product

import torch
from PIL import Image
from torch import Tensor, nn

from heatbox.analyses.inputs import ModelInputs
from heatbox.analyses.result import AnalysisResult, Chart, to_pil_image
from heatbox.errors import HeatboxError
from heatbox.networks.backbone import Backbone, create_timm_model
from heatbox.utils import device
from heatbox.visualization import drawing

_MAX_VISUALIZED_IMAGES = 8
_MAX_REMAINDER = 0.06  # the fraction of a side that whole tiles may leave uncovered
_POOL_COUNT = 4  # Gatys et al. match the first convolution and the first four pooling layers


def shuffle_tiles(pixels: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Shuffle `count` x `count` tiles in each `(N, 3, S, S)` image. Remainder pixels stay."""
    size, result = pixels.shape[-1] // count, pixels.clone()
    for image in result:
        grid = image[:, : count * size, : count * size]
        grid = grid.unflatten(2, (count, size)).unflatten(1, (count, size)).permute(1, 3, 0, 2, 4)
        grid.copy_(grid.flatten(0, 1)[torch.randperm(count**2, generator=rng)].view(grid.shape))
    return result


class TextureSynthesizer:
    """Synthesizes an image whose VGG features have another's Gram matrices (Gatys et al. 2015)."""

    def __init__(self, vgg: str, size: int, step_count: int, pretrained: bool | str = True) -> None:
        if not vgg.startswith("vgg"):
            raise HeatboxError(f"--vgg must be one of timm's VGGs, got {vgg}")
        model = create_timm_model(vgg, size, pretrained)
        layers = list(model.get_submodule("features").children())
        pools = [n for n, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
        del pools[_POOL_COUNT:]
        first = next(n for n, layer in enumerate(layers) if isinstance(layer, nn.ReLU))
        self.backbone, self.step_count = Backbone(model, size, frozen=True), step_count
        self._layers, self._gram_indices = layers[: pools[-1] + 1], {first, *pools}

    def compute_grams(self, maps: Tensor) -> list[Tensor]:
        grams = []
        for index, layer in enumerate(self._layers):
            with device.autocast(maps.device):
                maps = layer(maps)
            if index in self._gram_indices:
                flat = maps.float().flatten(2)
                grams.append(flat @ flat.mT / flat.shape[2])
        return grams

    def __call__(self, image: Tensor, rng: torch.Generator) -> Tensor:
        backbone = self.backbone.to(image.device)
        original = backbone.normalize(image[None])
        target_grams = self.compute_grams(original)
        noise = torch.randn(original.shape, generator=rng).to(original)
        texture = (original.mean((2, 3), keepdim=True) + 0.3 * noise).contiguous().requires_grad_()
        low, high = -backbone.mean / backbone.std, (255 - backbone.mean) / backbone.std
        optimizer = torch.optim.LBFGS([texture], max_iter=self.step_count, history_size=20)

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            grams = self.compute_grams(texture.contiguous(memory_format=device.MEMORY_FORMAT))
            pairs = zip(grams, target_grams, strict=True)
            losses = [(a - b).square().sum() / (b.square().sum() + 1e-9) for a, b in pairs]
            range_penalty = (texture - texture.clamp(low, high)).square().sum()
            # Scaled to the image, so that L-BFGS's fixed tolerances do not end it early.
            total = torch.stack(losses).sum() * texture.numel() + range_penalty
            total.backward()
            return total

        optimizer.step(compute_loss)
        return (texture.detach()[0] * backbone.std + backbone.mean).clamp(0, 255)


def analyze_scrambling(
    inputs: ModelInputs, tile_counts: list[int], step_count: int, vgg: str, vgg_weights: str | None
) -> AnalysisResult:
    """Measure top-1 accuracy on shuffled tiles and, if `step_count` is positive, on textures."""
    models, images, seed = inputs
    size, rng = images.preprocessing.size, torch.Generator().manual_seed(seed)
    for count in tile_counts:
        if count < 2 or size % count > _MAX_REMAINDER * size:
            raise HeatboxError(f"--tiles must be at least 2 and nearly divide {size}, got {count}")
    synthesizer = None
    if step_count > 0:
        synthesizer = TextureSynthesizer(vgg, size, step_count, vgg_weights or True)
    rows: list[tuple[Image.Image, ...]] = []
    predictions: dict[str, dict[str, list[Tensor]]] = {m.name: defaultdict(list) for m in models}
    for pixels in images.iterate_batches():
        variants = {"original": pixels}
        variants |= {f"{n}x{n} tiles": shuffle_tiles(pixels, n, rng) for n in tile_counts}
        if synthesizer:
            variants["texture"] = torch.stack([synthesizer(image, rng) for image in pixels])
        columns = (variant[: _MAX_VISUALIZED_IMAGES - len(rows)] for variant in variants.values())
        rows += zip(*(map(to_pil_image, column) for column in columns), strict=True)
        for model, (kind, variant) in product(models, variants.items()):
            predictions[model.name][kind].append(model.compute_logits(variant).argmax(1))
    top1 = {
        name: {k: float((torch.cat(v) == images.labels).double().mean()) for k, v in kinds.items()}
        for name, kinds in predictions.items()
    }
    series = {name: (list(variants), list(top1[name].values())) for name in top1}
    return AnalysisResult(
        {"top1": top1},
        [["top-1", *variants], *([name, *top1[name].values()] for name in top1)],
        [Chart("bar", "Accuracy on scrambled images", "", "top-1", series)],
        {"images": drawing.make_grid([*chain(*rows)], columns=len(variants))},
    )
