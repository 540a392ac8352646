from inspect import Parameter, signature

import pytest

import lightning_modules
from heatbox import networks

# A network's defaults fill in the settings that old checkpoints lack, so this difference stays.
DIFFERENT_DEFAULTS = {"Relation": {"image_size"}}
NETWORK_NAMES = {
    "Affinity": "AffinityNetwork", "BagNet": "BagNetwork", "BagOfFeatures": "BagOfFeaturesNetwork",
    "CAM": "CamNetwork", "GCNet": "GCNetwork", "RCNN": "RCNNNetwork", "Relation": "RelationNetwork",
    "VQA": "VQANetwork", "ZeroShot": "ZeroShotNetwork",
}  # fmt: skip


def get_defaults(classes):
    return {
        name: parameter.default
        for base in reversed(classes)
        for name, parameter in signature(base.__init__).parameters.items()
        if parameter.default is not Parameter.empty
    }


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_module_and_network_defaults_agree(name):
    module_defaults = get_defaults(getattr(lightning_modules, name).__mro__)
    network_defaults = get_defaults([getattr(networks, NETWORK_NAMES[name])])
    assert network_defaults.keys() <= module_defaults.keys()
    different = {key for key, value in network_defaults.items() if module_defaults[key] != value}
    assert different == DIFFERENT_DEFAULTS.get(name, set())
