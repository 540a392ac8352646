"""Hashes that are equal in every process."""

from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor


def compute_fingerprint(*parts: object) -> int:
    """Hash bytes by content and any other part by its `repr`, independently of the process."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part if isinstance(part, (bytes, memoryview)) else repr(part).encode())
    return digest.intdigest()


def serialize_parts(parts: Iterable[object]) -> bytes:
    """Return bytes that have the same fingerprint as `parts`, and hash much faster."""
    return "".join(map(repr, parts)).encode()


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
