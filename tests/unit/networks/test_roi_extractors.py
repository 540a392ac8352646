"""RoI pooling and warping."""

import torch
from torchvision import ops

from heatbox.data.datasets.voc import VOCCatalog
from heatbox.networks import RCNNNetwork
from heatbox.networks.layers.roi_extractors import roi_average_pool


def test_roi_pooling_matches_densely_sampled_roi_align():
    torch.manual_seed(0)
    maps, corners = (
        torch.randn(1, 9, 11, 3),
        torch.tensor([[[0.1, 0.2, 0.9, 0.6], [0.4, 0.3, 0.5, 0.9]]]),
    )
    in_cells = [corners[0] * torch.tensor([11, 9, 11, 9])]
    for grid in (1, 3):
        expected = ops.roi_align(maps.permute(0, 3, 1, 2), in_cells, grid, 1.0, 200, aligned=True)
        expected = expected.permute(0, 2, 3, 1).flatten(1)
        torch.testing.assert_close(
            roi_average_pool(maps, corners, grid)[0], expected, atol=1e-3, rtol=0
        )


def test_roi_warp_adds_context_and_pads_with_mean():
    network = RCNNNetwork(
        VOCCatalog.classes, "test_resnet", pretrained=False, regions="warp", warp_size=64
    )
    image = torch.zeros(1, 400, 400, 3, dtype=torch.uint8)
    image[:, :100, 120:280] = 255
    crop = network.regions.warp_rois(image, torch.tensor([[[0.3, 0, 0.7, 0.25]]]))[0]
    expected = torch.zeros(3, 64, 64)
    expected[:, :16], expected[:, 16:48, 16:48] = network.backbone.mean, 255
    torch.testing.assert_close(crop, expected, atol=0.01, rtol=0)
