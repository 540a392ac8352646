"""A safe reader for the format of torch before 1.6, which `weights_only=True` rejects.

The released BagNets use it. A file has five pickles (magic number, version, system information,
content and storage keys), followed by the length and the data of each storage.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import torch
from torch import Tensor

_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64, "FloatStorage": torch.float32, "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ByteStorage": torch.uint8, "BoolStorage": torch.bool,
}  # fmt: skip


def load_weights(file: BinaryIO) -> Any:
    """Load a torch file in the legacy or the current format, without executing code from it."""
    if _is_legacy_format(file):
        return _LegacyUnpickler(file).load_content()
    return torch.load(file, map_location="cpu", weights_only=True)


@contextmanager
def convert_legacy_weights(path: Path) -> Iterator[Path]:
    """Yield `path`, or a converted copy if it is in the legacy format, for timm to open."""
    with path.open("rb") as file, ExitStack() as cleanup:
        if _is_legacy_format(file):
            path = Path(cleanup.enter_context(TemporaryDirectory()), "weights.pth")
            torch.save(load_weights(file), path)
        yield path


def _is_legacy_format(file: BinaryIO) -> bool:
    header = file.read(len(_LEGACY_HEADER))
    file.seek(0)
    return header == _LEGACY_HEADER


class _LegacyUnpickler(pickle.Unpickler):
    """Builds tensors and containers, and imports nothing that the file names."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._file, self._remaining_bytes = file, os.fstat(file.fileno()).st_size
        self._storages: dict[str, Tensor] = {}

    def load_content(self) -> Any:
        _magic, _version, _system, content, keys = (self.load() for _ in range(5))
        for key in keys:
            storage = self._storages.pop(key)
            length = int.from_bytes(self._file.read(8), "little")
            byte_count = self._file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
            if (length, byte_count) != (len(storage), storage.nbytes):
                raise pickle.UnpicklingError(f"storage {key} is truncated")
        if self._storages:
            raise pickle.UnpicklingError(f"storage {next(iter(self._storages))} is missing")
        return content

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in _STORAGE_DTYPES:
                return name
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda data, offset, size, stride, *_: data.as_strided(size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed in a weights file")

    def persistent_load(self, persistent_id: Any) -> Tensor:
        _, kind, key, _device, length, view = persistent_id
        if key not in self._storages:
            self._remaining_bytes -= length * _STORAGE_DTYPES[kind].itemsize
            if view is not None or self._remaining_bytes < 0:
                raise pickle.UnpicklingError(f"storage {key} is a view or exceeds the file size")
            self._storages[key] = torch.empty(length, dtype=_STORAGE_DTYPES[kind])
        return self._storages[key]
