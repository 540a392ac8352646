import os
from pickle import UnpicklingError

import pytest
import timm
import torch

from heatbox.errors import HeatboxError
from heatbox.io.legacy_weights import convert_legacy_weights
from heatbox.networks.backbone import create_timm_model


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def load_converted(path):
    with convert_legacy_weights(path) as converted_path:
        return torch.load(converted_path, weights_only=True)


def test_conversion_preserves_tensors_of_any_layout(tmp_path):
    base = torch.randn(4, 6)
    content = {
        "base": base,
        "view": base[1:3, ::2].T,
        "count": torch.tensor(7),
        "none": torch.empty(0, 3),
        "inner": {"half": base.half(), "parameter": torch.nn.Parameter(base + 1), "epoch": 3},
    }
    torch.testing.assert_close(
        load_converted(save_legacy(content, tmp_path / "old")), content, atol=0, rtol=0
    )


def test_backbone_loads_legacy_file_and_names_truncated_file(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    path = save_legacy(state, tmp_path / "old.pth")
    torch.testing.assert_close(create_timm_model("test_resnet", 32, str(path)).state_dict(), state)
    content = path.read_bytes()
    for length in (20, 500, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(HeatboxError, match=r"old\.pth"):
            create_timm_model("test_resnet", 32, str(path))


def test_legacy_file_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(UnpicklingError, match="mkdir"):
        load_converted(save_legacy({"weight": Payload()}, tmp_path / "old"))
    assert not (tmp_path / "executed").exists()
