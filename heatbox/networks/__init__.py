"""Networks, which map uint8 images to a `Prediction`."""

from heatbox.networks.affinity import AffinityNetwork, RefinedClassifier
from heatbox.networks.bag_of_features import BagOfFeaturesNetwork
from heatbox.networks.bagnet import BagNetwork
from heatbox.networks.base import DetectionNetwork, Network, SerializableModule
from heatbox.networks.cam import CamNetwork
from heatbox.networks.crop_classifier import CropClassifier
from heatbox.networks.gcnet import GCNetwork
from heatbox.networks.mask_generators import LearnedGenerator
from heatbox.networks.rcnn import RCNNNetwork
from heatbox.networks.relation import RelationNetwork
from heatbox.networks.vqa import VQANetwork
from heatbox.networks.zero_shot import ZeroShotNetwork

__all__ = [
    "AffinityNetwork",
    "BagNetwork",
    "BagOfFeaturesNetwork",
    "CamNetwork",
    "CropClassifier",
    "DetectionNetwork",
    "GCNetwork",
    "LearnedGenerator",
    "Network",
    "RCNNNetwork",
    "RefinedClassifier",
    "RelationNetwork",
    "SerializableModule",
    "VQANetwork",
    "ZeroShotNetwork",
]
