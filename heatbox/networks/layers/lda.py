"""Linear discriminant analysis (LDA) from running sums."""

import torch
from torch import Tensor, nn

_SHRINKAGE = 0.25  # times the mean feature variance, added to the within-class covariance
_TEMPERATURE = 7.0  # LDA is overconfident with hundreds of channels


class LinearDiscriminant(nn.Module):
    """An LDA classifier. With tens of images per class, it outperforms a gradient-trained layer."""

    counts: Tensor
    sums: Tensor
    products: Tensor

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        shapes = {"counts": (classes, 1), "sums": (classes, channels), "products": (channels,) * 2}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def observe(self, features: Tensor, targets: Tensor) -> None:
        """Update the sums with `(N, channels)` `features` and `(N, classes)` one-hot `targets`."""
        features, targets = features.double(), targets.double()
        self.counts += targets.sum(0)[:, None]
        self.sums += targets.T @ features
        self.products += features.T @ features

    def forward(self, features: Tensor) -> Tensor:
        count, means = self.counts.sum().clamp(min=1), self.sums / self.counts.clamp(min=1)
        within = (self.products - means.T @ self.sums) / count
        variance = (self.products.diagonal() / count - (self.sums.sum(0) / count).square()).mean()
        ridge = (_SHRINKAGE * variance + 1e-6) * torch.eye(len(within)).to(within)
        weight: Tensor = torch.linalg.solve(within + ridge, means.T)
        logits = features.double() @ weight - (means * weight.T).sum(1) / 2
        return (logits / _TEMPERATURE).float()
