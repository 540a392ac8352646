"""Conv-BatchNorm fusion for inference."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from heatbox.networks.layers.depthwise import is_slow_in_bf16
from heatbox.utils.device import MEMORY_FORMAT


def fuse_for_inference(
    model: nn.Module, run_model: Callable[[nn.Module], Tensor], dtype: torch.dtype
) -> nn.Module:
    """Return a copy of `model` with batch norms fused into convolutions and weights in `dtype`.

    `run_model` applies a model to one fixed input, to trace and to verify the fusion.
    """
    fused = deepcopy(model)
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False):
            expected = _fuse_batch_norms(fused, run_model)
            # The fusion is invalid if a convolution's output has another consumer.
            if not (run_model(fused) - expected).norm() <= 1e-2 * expected.norm():
                fused = deepcopy(model)
    for module in fused.modules():
        if type(module) in (nn.Conv2d, nn.Linear) and not is_slow_in_bf16(module):
            module.to(dtype)
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=MEMORY_FORMAT)
    return fused


def _fuse_batch_norms(model: nn.Module, run_model: Callable[[nn.Module], Tensor]) -> Tensor:
    """Fuse in place the pairs that one traced forward pass finds, and return its output."""
    latest: list[tuple[nn.Module, Tensor]] = []
    producers: dict[nn.Module, nn.Module] = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if latest and isinstance(module, nn.BatchNorm2d) and inputs[0] is latest[0][1]:
            producers[module] = latest[0][0]
        latest[:] = [(module, output)]

    layers = [m for m in model.modules() if isinstance(m, nn.BatchNorm2d | nn.Conv2d)]
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    output = run_model(model)
    for hook in hooks:
        hook.remove()
    for name, norm in list(model.named_modules()):
        conv = producers.get(norm)
        # Subclasses with weight standardization would undo the fusion.
        if type(conv).__name__ in ("Conv2d", "Conv2dSame") and isinstance(conv, nn.Conv2d):
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps,
                norm.weight, norm.bias,
            )  # fmt: skip
            # timm's BatchNormAct2d includes the activation.
            model.set_submodule(name, getattr(norm, "act", nn.Identity()))
    return output
