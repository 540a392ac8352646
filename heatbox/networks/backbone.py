"""Adapts any timm CNN or ViT to map uint8 images to a feature map."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any, Self, cast

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from heatbox.errors import HeatboxError, format_suggestion
from heatbox.io.images import Preprocessing
from heatbox.io.legacy_weights import convert_legacy_weights
from heatbox.networks.layers.conv_bn_fusion import fuse_for_inference
from heatbox.networks.layers.depthwise import force_fp32_gradients
from heatbox.utils import device
from heatbox.utils.hashing import compute_fingerprint, get_tensor_bytes


@contextmanager
def _suppress_timm_warnings() -> Iterator[None]:
    """timm warns about the weights of the stages that `cut` drops."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def get_pretrained_config(name: str) -> dict[str, Any]:
    """Return a timm model's `pretrained_cfg`, without downloading."""
    if not timm.is_model(name):
        raise HeatboxError(
            f"timm has no model {name}.{format_suggestion(name, timm.list_models())}"
        )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged_names = timm.list_pretrained(f"{name.split('.')[0]}.*")
        raise HeatboxError(
            f"timm has no weights {name}. It has: {', '.join(tagged_names)}"
        ) from None
    return config.to_dict() if config else {}


def _find_cached_weights(name: str) -> str | None:
    """Return previously downloaded weights, so that timm does not query the hub for newer ones."""
    config = get_pretrained_config(name)
    if not (repository := config.get("hf_hub_id")) or config.get("hf_hub_filename"):
        return None
    path = try_to_load_from_cache(repository, "model.safetensors")
    return path if isinstance(path, str) else None


@_suppress_timm_warnings()
def create_timm_model(
    name: str,
    image_size: int,
    pretrained: bool | str,
    output_stride: int | None = None,
    cut: int = 0,
) -> nn.Module:
    """Build a timm model, or raise `HeatboxError`.

    Args:
        pretrained: Whether to load the published weights, or a weights file for the full model.
        cut: The number of last stages to drop (blocks, for a ViT).
    """
    if cut < 0:
        raise HeatboxError(f"cut must be at least 0, got {cut}")
    if cut and isinstance(pretrained, str):
        create_timm_model(
            name, image_size, pretrained
        )  # validates the file: a cut model is not strict
    options: dict[str, Any] = {}
    if get_pretrained_config(name).get("fixed_input_size"):
        options["img_size"] = image_size
    if output_stride is not None:
        options["output_stride"] = output_stride
    if cut:
        options |= {"features_only": True, "out_indices": (-1 - cut,)}
    description = (
        f"{name} with image_size {image_size}, output_stride {output_stride} and cut {cut}"
    )
    file = None
    if isinstance(pretrained, str):
        if not Path(pretrained).is_file():
            raise HeatboxError(f"weights must be an existing file, got {pretrained}")
        file = pretrained
        description += f" from {file}"
    elif pretrained and (file := _find_cached_weights(name)):
        description += f" from {file} (delete it to download it again)"
    try:
        with convert_legacy_weights(Path(file)) if file else nullcontext() as converted_file:
            if converted_file:
                options["pretrained_cfg_overlay"] = {
                    "file": str(converted_file),
                    "custom_load": False,
                }
            return timm.create_model(name, pretrained=bool(pretrained), **options)
    except (TypeError, AssertionError, IndexError) as error:
        hint = "Not every model supports output_stride; cut also enlarges the maps."
        raise HeatboxError(f"timm cannot build {description}: {error}. {hint}") from error
    except UnpicklingError as error:
        raise HeatboxError(
            f"timm cannot load {description}: it is not a file of weights"
        ) from error
    except Exception as error:  # the hub client and each file format raise their own types
        cause = " ".join(str(error).split())[:300]
        raise HeatboxError(f"timm cannot load {description}: {cause}") from error


class Backbone(nn.Module):
    """Wraps a model from `create_timm_model`. `frozen` covers weights, statistics and dropout.

    With `keep_head`, the features are the model's own class scores, as a map of one pixel.
    """

    mean: Tensor
    std: Tensor

    if TYPE_CHECKING:  # `nn.Module.__call__` returns `Any`

        def __call__(self, images: Tensor) -> Tensor: ...

    def __init__(self, model: Any, image_size: int, frozen: bool, keep_head: bool = False) -> None:
        super().__init__()
        config = model.pretrained_cfg
        self.name = config["architecture"]
        self.preprocessing = Preprocessing(image_size, config.get("interpolation", "bicubic"))
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(config[statistic]).view(3, 1, 1) * 255)
        patches = getattr(getattr(model, "patch_embed", None), "proj", None)
        if (
            isinstance(patches, nn.Conv2d)
            and not any(patches.padding)
            and image_size % patches.stride[0]
        ):
            # The remaining pixels would be dropped, and the map would no longer cover the image.
            raise HeatboxError(
                f"image_size must be a multiple of {patches.stride[0]} for {self.name}, "
                f"got {image_size}"
            )
        self._keeps_head = keep_head
        if hasattr(model, "reset_classifier") and not keep_head:
            model.reset_classifier(0)
        self.model = model.eval()
        self.frozen = False
        self._pools_early = False  # as PiT does, whose last features are its class token
        self._fused_models: dict[object, nn.Module] = {}  # a dict keeps them out of state_dict
        self.register_load_state_dict_post_hook(_clear_fused_models)  # type: ignore[no-untyped-call]
        self.channels, self.side = self._probe_features()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=device.MEMORY_FORMAT)
        force_fp32_gradients(model)
        if frozen:
            self.freeze()
        self.train()

    def freeze(self) -> None:
        self.frozen = True
        self.model.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.model.train(mode and not self.frozen)
        return self

    def key(self, *settings: object) -> tuple[object, ...] | None:
        """Return the feature cache key, given the build `settings`; None if it is trainable."""
        if not self.frozen:
            return None
        weights = compute_fingerprint(
            timm.__version__, *map(get_tensor_bytes, self.state_dict().values())
        )
        return weights, list(settings)

    def normalize(self, images: Tensor) -> Tensor:
        pixels = images.to(torch.float32, memory_format=device.MEMORY_FORMAT, copy=True)
        return pixels.sub_(self.mean).div_(self.std)

    def forward(self, images: Tensor) -> Tensor:
        if not self.frozen:
            return self.forward_unfused(images)
        dtype = device.get_autocast_dtype(images.device)
        if (images.device, dtype) not in self._fused_models:
            with torch.inference_mode(False):  # gradients may later pass through the copy
                probe = self.create_probe_image().to(images.device)
                copy = fuse_for_inference(
                    self.model, lambda model: self._extract_features(model, probe), dtype
                )
            self._fused_models[images.device, dtype] = (
                copy  # GC-Net's classifier runs in two dtypes
            )
        fused_model = self._fused_models[images.device, dtype]
        with torch.set_grad_enabled(images.requires_grad):
            chunks = images.split(device.select_inference_batch_size(images.device))
            features = [self._extract_features(fused_model, chunk) for chunk in chunks]
        with torch.autocast(images.device.type, enabled=False):  # CPU autocast rejects fp16 tokens
            return features[0] if len(features) == 1 else torch.cat(features)

    def forward_unfused(self, images: Tensor) -> Tensor:
        """Return features from the original model, so that hooks on its layers run."""
        return self._extract_features(self.model, images)

    def create_probe_image(self) -> Tensor:
        """Return a fixed (1, 3, size, size) noise image, without using the global RNG."""
        shape = (1, 3, self.preprocessing.size, self.preprocessing.size)
        return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()

    def _extract_features(self, model: Any, images: Tensor) -> Tensor:
        pixels = self.normalize(images)
        if self._keeps_head:
            return cast(Tensor, model(pixels)[..., None, None])
        if self._pools_early:
            outputs = model.forward_intermediates(pixels, indices=1, intermediates_only=True)
            return cast(Tensor, outputs[-1])
        is_full_model = hasattr(model, "forward_features")
        features = model.forward_features(pixels) if is_full_model else model(pixels)[-1]
        if not isinstance(features, Tensor):
            raise RuntimeError("its output is not a single tensor")
        return self.to_feature_map(features)

    def to_feature_map(self, features: Tensor) -> Tensor:
        """Convert the output of one of the model's layers to (B, channels, H, W)."""
        model = self.model
        if features.ndim == 3:
            patches = features[:, getattr(model, "num_prefix_tokens", 0) :]
            side = math.isqrt(patches.shape[1])
            grid: Tensor = patches[:, -side * side :].unflatten(1, (side, side))
            return grid.permute(0, 3, 1, 2)
        channels_last = str(getattr(model, "output_fmt", "")).endswith("NHWC")
        return features.permute(0, 3, 1, 2) if channels_last else features

    def _trace_features(self) -> Tensor:
        """Return features for their shape and graph: of an empty batch, if the model allows."""
        try:
            return self._extract_features(self.model, self.create_probe_image()[:0])
        except RuntimeError, ZeroDivisionError, IndexError:
            return self._extract_features(self.model, self.create_probe_image())

    def _probe_features(self) -> tuple[int, int]:
        """Return (channels, side), and freeze unused parameters, which DDP would wait for."""
        try:
            with torch.enable_grad():
                features = self._trace_features()
                if features.shape[2:].numel() == 1 and hasattr(self.model, "cls_token"):
                    self._pools_early = True
                    features = self._trace_features()
        except (RuntimeError, AssertionError, AttributeError) as error:
            size = self.preprocessing.size
            raise HeatboxError(
                f"{self.name} returns no feature map at image_size {size}: {error}"
            ) from error
        visited, stack = set(), [features.grad_fn]
        while stack:
            node = stack.pop()
            if node is not None and node not in visited:
                visited.add(node)
                stack += [parent for parent, _ in node.next_functions]
        used = {getattr(node, "variable", None) for node in visited}
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter in used)
        return features.shape[1], features.shape[-1]


def _clear_fused_models(backbone: Backbone, _: object) -> None:
    backbone._fused_models = {}
