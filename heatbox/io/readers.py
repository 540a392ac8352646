"""Readers for user files, which limit the size and raise `HeatboxError` with the path."""

import json
import os
from collections import Counter
from typing import Any

import yaml

from heatbox.errors import wrap_read_errors

MAX_BYTES = 2_000_000_000
MAX_SIDECAR_BYTES = 64_000_000  # for configuration files and per-image annotations


def read_bytes(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> bytes:
    with wrap_read_errors(path), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise ValueError(f"it is over the limit of {limit:,} bytes")
        return file.readall()


def read_text(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> str:
    content = read_bytes(path, limit)
    with wrap_read_errors(path):
        if "\0" in (text := content.decode(json.detect_encoding(content))):
            raise ValueError("it contains zero bytes (NUL), so it is corrupt or is not text")
    return text


def read_yaml(path: str | os.PathLike[str], loader: Any = yaml.SafeLoader) -> Any:
    class UniqueKeyLoader(loader):  # type: ignore[misc]
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            keys = Counter(key.value for key, _ in node.value if isinstance(key.value, str))
            # PyYAML would silently drop the first value of a duplicate key.
            if duplicates := [key for key, count in keys.items() if count > 1 and key != "<<"]:
                raise ValueError(f"it has the key {duplicates[0]} twice")
            return node

    with wrap_read_errors(path, yaml.YAMLError):
        return yaml.load(read_text(path, MAX_SIDECAR_BYTES), UniqueKeyLoader)
