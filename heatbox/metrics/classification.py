"""Top-k accuracy and multi-label average precision."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_average_precision
from torchmetrics.utilities import dim_zero_cat

from heatbox.records import IGNORE_LABEL


class TopKAccuracy(Metric):
    """Top-1 and top-5 over images. With five classes or fewer, top-5 is 1."""

    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(3, dtype=torch.long), "sum")

    def update(self, ranks: Tensor) -> None:
        """Add `ranks` of shape (B,): each ground truth class's index in the predicted ranking."""
        counts = torch.stack([(ranks < 1).sum(), (ranks < 5).sum(), (ranks >= 0).sum()])
        self.counts += counts.to(self.counts.device)

    def compute(self) -> dict[str, Tensor]:
        top1, top5, total = self.counts.double()
        return {"top1": top1 / total, "top5": top5 / total}


class LabelAveragePrecision(Metric):
    """Each class's average precision, without interpolation; NaN for one with no positives."""

    full_state_update = False
    logits: list[Tensor]
    targets: list[Tensor]

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.add_state("logits", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        # Only flat float32 states can be gathered when some rank has none.
        self.logits.append(logits.float().flatten().to(self.device))
        self.targets.append(targets.float().flatten().to(self.device))

    def compute(self) -> Tensor:
        logits = dim_zero_cat(self.logits).view(-1, self.class_count).cpu()
        targets = dim_zero_cat(self.targets).view(-1, self.class_count).cpu().long()
        precisions = torch.full((self.class_count,), torch.nan, dtype=torch.double)
        for label in (targets == 1).any(0).nonzero().flatten().tolist():
            # Ranks distinguish large logits that a sigmoid would all round to 1.
            ranks = logits[:, label].unique(return_inverse=True)[1].double() / len(logits)
            precisions[label] = binary_average_precision(
                ranks, targets[:, label], None, IGNORE_LABEL
            )
        return precisions

    def select_threshold(self) -> float | None:
        """Return the score that best separates present from absent classes, over all classes.

        It lies midway between two observed logits, and maximizes the Matthews correlation
        coefficient. It is None if none is better than chance.
        """
        with self.sync_context():
            logits, targets = dim_zero_cat(self.logits).cpu(), dim_zero_cat(self.targets).cpu()
        logits, order = logits[targets != IGNORE_LABEL].double().sort(descending=True)
        true_positives = targets[targets != IGNORE_LABEL][order].double().cumsum(0)
        count = len(logits)
        if count < 2:
            return None
        positive_count, predicted_counts = true_positives[-1], torch.arange(1, count).double()
        covariances = count * true_positives[:-1] - predicted_counts * positive_count
        correlations = covariances / (predicted_counts * (count - predicted_counts)).sqrt()
        correlations[logits[:-1] == logits[1:]] = 0  # no threshold falls between equal logits
        index = int(correlations.argmax())
        return (
            float(logits[index : index + 2].mean().sigmoid()) if correlations[index] > 0 else None
        )
