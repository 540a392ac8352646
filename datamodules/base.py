"""The base of every DataModule: sharding across ranks, and the epoch to resume at."""

from typing import Any

from pytorch_lightning import LightningDataModule

from heatbox.data.loading.samplers import (
    BatchRequest,
    TrainingBatchSampler,
    shard_evaluation_batches,
)
from heatbox.utils.distributed import get_run_seed


class ShardedDataModule(LightningDataModule):
    """Without a Trainer, it is the only rank and stays in epoch 0."""

    _resumed_epoch = 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._get_epoch()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_epoch = state_dict["epoch"]

    def create_train_sampler(
        self, sample_count: int, batch_size: int, min_samples: int = 0
    ) -> TrainingBatchSampler:
        seed, shard = get_run_seed(), self._get_rank_and_world_size()
        return TrainingBatchSampler(
            sample_count, batch_size, seed, self._get_epoch, *shard, min_samples
        )

    def create_evaluation_sampler(self, sample_count: int, batch_size: int) -> list[BatchRequest]:
        return shard_evaluation_batches(sample_count, batch_size, *self._get_rank_and_world_size())

    def _get_epoch(self) -> int:
        """On resuming, Lightning starts the loader's workers before it restores its own count."""
        progress: Any = self.trainer and self.trainer.fit_loop.epoch_progress.current
        return max(int(progress.processed) if progress else 0, self._resumed_epoch)

    def _get_rank_and_world_size(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
