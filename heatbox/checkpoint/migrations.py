"""Converts checkpoints of earlier format versions, in memory."""

import re
from typing import Any

FORMAT_VERSION = 2
METADATA_KEY = "heatbox"

# Version 1's names, and version 2's.
_NETWORK_NAMES = {
    "AnsweringNetwork": "VQANetwork",
    "CroppingNetwork": "CropClassifier",
    "RegionNetwork": "RCNNNetwork",
    "StockClassifier": "TimmClassifier",
}
# By the version 2 name of the outermost network, so that users' networks keep their own names.
_CAM_STATE_NAMES = {r"(classifier\.module\.)?added": r"\1head_conv"}
_STATE_NAMES = {
    "BagOfFeaturesNetwork": {"uses": "cluster_counts"},
    "CamNetwork": _CAM_STATE_NAMES,
    "CropClassifier": _CAM_STATE_NAMES,
    "GCNetwork": _CAM_STATE_NAMES,
    "RCNNNetwork": {r"head\.narrow": "head.channel_reduction"},
    "RefinedClassifier": _CAM_STATE_NAMES,
    "VQANetwork": {"seeing": "image_classifier", "reading": "word_embedding"},
    "ZeroShotNetwork": {
        "describe": "attribute_encoder",
        "centre": "attribute_mean",
        "spread": "attribute_std",
    },
}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Bring `checkpoint`, whose format version is at most `FORMAT_VERSION`, to that version."""
    metadata = checkpoint[METADATA_KEY]
    if metadata["format_version"] == FORMAT_VERSION:
        return
    for config in (metadata, metadata["settings"].get("classifier")):
        if isinstance(config, dict):
            config["network"] = _NETWORK_NAMES.get(config["network"], config["network"])
    if "rule" in metadata:
        metadata["rule"]["relative_to"] = metadata["rule"].pop("of")
    checkpoint["state_dict"] = {
        _rename_state_key(key, metadata["network"]): tensor
        for key, tensor in checkpoint["state_dict"].items()
    }
    metadata["format_version"] = FORMAT_VERSION


def _rename_state_key(key: str, network_name: str) -> str:
    for pattern, replacement in _STATE_NAMES.get(network_name, {}).items():
        key = re.sub(rf"^network\.{pattern}(?=\.|$)", f"network.{replacement}", key)
    return "dummy_parameter" if key == "anchor" else key
