"""Selection of the device, precision, memory format and number of DataLoader workers."""

import torch

from heatbox.utils.process import get_cpu_count

MEMORY_FORMAT = torch.channels_last


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if `device` has one natively. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device) -> torch.autocast:
    dtype = select_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of convolutions on `device` under the current autocast state."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else torch.float32


def select_worker_count(device: torch.device, local_world_size: int = 1) -> int:
    """Return `num_workers`. CPU training competes with workers for cores, so it gets few."""
    cores_per_rank = get_cpu_count() // local_world_size
    return min(12, cores_per_rank // 8 if device.type == "cpu" else max(1, cores_per_rank - 1))


def select_inference_batch_size(device: torch.device) -> int:
    """Return the default batch size. On a CPU, larger batches overflow the cache."""
    return 16 if device.type == "cpu" else 128
