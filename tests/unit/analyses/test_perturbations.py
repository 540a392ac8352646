from collections import Counter

import numpy as np
import torch
from PIL import Image

from heatbox.analyses.inputs import mask_cells
from heatbox.analyses.scrambling import TextureSynthesizer, shuffle_tiles
from heatbox.data.synthetic.scenes import draw_scene


def test_mask_cells_averages_only_the_masked_cells():
    image, masks = torch.rand(3, 9, 9), torch.tensor([[[False, True], [False, False]]])
    expected = image.clone()
    expected[:, :4, 4:8] = image[:, :4, 4:8].mean((1, 2), keepdim=True)
    torch.testing.assert_close(mask_cells(image, masks, 4)[0], expected)


def test_shuffle_tiles_permutes_whole_tiles():
    image = torch.arange(3 * 13 * 13.0).view(1, 3, 13, 13)
    shuffled = shuffle_tiles(image, 3, torch.Generator().manual_seed(0))

    def list_tiles(pixels):
        tiles = (pixels[0, :, 4 * i : 4 * i + 4, 4 * j : 4 * j + 4] for i, j in np.ndindex(3, 3))
        return [tuple(tile.flatten().tolist()) for tile in tiles]

    assert list_tiles(shuffled) != list_tiles(image)
    assert Counter(list_tiles(shuffled)) == Counter(list_tiles(image))


def test_texture_matches_gram_matrices_but_not_layout():
    torch.manual_seed(0)
    synthesizer = TextureSynthesizer("vgg11", 32, 30, pretrained=False)
    scene = Image.fromarray(draw_scene(np.random.default_rng(0), [1])[0]).resize((64, 64))
    image = torch.from_numpy(np.array(scene)).permute(2, 0, 1).float()[:, 16:48, 16:48]
    texture = synthesizer(image, torch.Generator().manual_seed(0))
    expected, texture_grams, noise_grams = (
        synthesizer.compute_grams(synthesizer.backbone.normalize(pixels[None]))
        for pixels in (image, texture, 255 * torch.rand(3, 32, 32))
    )
    texture_error, noise_error = (
        sum((a - b).norm() / b.norm() for a, b in zip(grams, expected, strict=True))
        for grams in (texture_grams, noise_grams)
    )
    assert texture_error < 0.3 * noise_error
    centered = [(x - x.mean((1, 2), keepdim=True)).flatten() for x in (image, texture)]
    assert torch.cosine_similarity(*centered, 0).abs() < 0.5
