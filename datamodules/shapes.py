from torch import Tensor
from torch.utils.data import DataLoader

from datamodules.base import ShardedDataModule
from heatbox.data.loading.dataloader import create_dataloader
from heatbox.data.synthetic.shapes import ShapeDataset
from heatbox.shapes import ShapeKind
from heatbox.utils.distributed import get_run_seed
from heatbox.utils.validation import validate_minimum


class Shapes(ShardedDataModule):
    """Random coefficients for a mask generator, of the `shape_kind` that the module sets.

    Args:
        train_shapes: New shapes per epoch.
        val_shapes: Validation shapes.
        test_shapes: Test shapes.
        batch_size: Shapes per step in each process.
    """

    def __init__(
        self,
        train_shapes: int = 6000,
        val_shapes: int = 256,
        test_shapes: int = 2000,
        batch_size: int = 8,
    ) -> None:
        super().__init__()
        validate_minimum(1, train_shapes=train_shapes, val_shapes=val_shapes)
        validate_minimum(1, test_shapes=test_shapes, batch_size=batch_size)
        self.train_shapes, self.val_shapes, self.test_shapes = train_shapes, val_shapes, test_shapes
        self.batch_size = batch_size
        self.shape_kind: ShapeKind = "rectangle"

    def train_dataloader(self) -> DataLoader[Tensor]:
        sampler = self.create_train_sampler(self.train_shapes, self.batch_size)
        return create_dataloader(ShapeDataset(self.shape_kind, "train", get_run_seed()), sampler)

    def val_dataloader(self) -> DataLoader[Tensor]:
        sampler = self.create_evaluation_sampler(self.val_shapes, self.batch_size)
        return create_dataloader(ShapeDataset(self.shape_kind, "val", 0), sampler)

    def test_dataloader(self) -> DataLoader[Tensor]:
        sampler = self.create_evaluation_sampler(self.test_shapes, self.batch_size)
        return create_dataloader(ShapeDataset(self.shape_kind, "test", 0), sampler)
