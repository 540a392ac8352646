import importlib
import logging
import subprocess
import sys

import pytest
import torch

from heatbox import HeatboxError
from heatbox.checkpoint.factory import load_network
from heatbox.checkpoint.serialization import write_network
from heatbox.networks import CamNetwork, SerializableModule
from heatbox.records import Classes
from tests.helpers.predicting import write_model

PLUGIN = """
from torch import nn
from heatbox.io.images import Preprocessing
from heatbox.networks import Network

class {name}(Network):
    def __init__(self, classes, width):
        super().__init__(classes)
        self.keep_settings(locals())
        self.preprocessing, self.head = Preprocessing(8), nn.Linear(width, len(classes))

    def encode(self, images, for_training=False):
        return images
"""


@pytest.fixture
def import_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(SerializableModule, "by_name", dict(SerializableModule.by_name))
    monkeypatch.syspath_prepend(tmp_path)

    def import_plugin(class_name):
        (tmp_path / "network_plugin.py").write_text(PLUGIN.format(name=class_name))
        return importlib.import_module("network_plugin")

    yield import_plugin
    sys.modules.pop("network_plugin", None)


@pytest.mark.parametrize("legacy_settings", [{}, {"pretrained": False}])
def test_network_without_pretrained_parameter_loads(import_plugin, tmp_path, legacy_settings):
    network = import_plugin("PlainNetwork").PlainNetwork(Classes(("a", "b"), ("a", "b")), 3)
    assert network.settings == {"width": 3}
    network.settings |= legacy_settings  # as 0.4.0 stored them
    write_network(network, tmp_path / "plain.ckpt")
    loaded = load_network(tmp_path / "plain.ckpt")
    assert loaded.settings == {"width": 3}
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())


def test_registry_rejects_duplicate_name_from_another_module(import_plugin):
    with pytest.raises(HeatboxError, match=r"heatbox\.networks\.cam and network_plugin"):
        import_plugin("CamNetwork")
    assert SerializableModule.by_name["CamNetwork"] is CamNetwork


def test_registry_accepts_reloaded_module(import_plugin):
    plugin = importlib.reload(import_plugin("PlainNetwork"))
    assert SerializableModule.by_name["PlainNetwork"] is plugin.PlainNetwork


def test_load_leaves_allocator_and_timm_logger_unchanged(tmp_path):
    code = (
        "import logging, sys, heatbox\n"
        "from heatbox.utils.process import configure_allocator\n"
        "heatbox.load(sys.argv[1], 'cpu')\n"
        "print(configure_allocator.cache_info().currsize, logging.getLogger('timm').level)"
    )
    command = [sys.executable, "-c", code, write_model(tmp_path / "model.ckpt")]
    assert subprocess.check_output(command, text=True).split() == ["0", str(logging.NOTSET)]
