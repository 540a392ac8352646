"""Helpers for distributed training."""

import os
from itertools import chain

import torch


def get_run_seed() -> int:
    """Return the seed of Lightning's `seed_everything`, which is equal on every rank."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def all_gather_objects[Item](items: list[Item]) -> list[Item]:
    """Return the concatenation of every rank's `items`, in rank order."""
    if not torch.distributed.is_initialized():
        return items
    items_by_rank = [items] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(items_by_rank, items)
    return list(chain(*items_by_rank))
