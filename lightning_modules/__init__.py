"""One LightningModule per method, and their base classes."""

from lightning_modules.affinity import Affinity
from lightning_modules.bag_of_features import BagOfFeatures
from lightning_modules.bagnet import BagNet
from lightning_modules.cam import CAM
from lightning_modules.classifier import Classifier
from lightning_modules.detector import Detector
from lightning_modules.gcnet import GCNet
from lightning_modules.learner import Learner
from lightning_modules.mask_generator import MaskGenerator
from lightning_modules.method import Method
from lightning_modules.probe import Probe
from lightning_modules.rcnn import RCNN
from lightning_modules.region_tuning import RegionTuning
from lightning_modules.relation import Relation
from lightning_modules.solver import Solver
from lightning_modules.vqa import VQA
from lightning_modules.zero_shot import ZeroShot

__all__ = [
    "CAM",
    "RCNN",
    "VQA",
    "Affinity",
    "BagNet",
    "BagOfFeatures",
    "Classifier",
    "Detector",
    "GCNet",
    "Learner",
    "MaskGenerator",
    "Method",
    "Probe",
    "RegionTuning",
    "Relation",
    "Solver",
    "ZeroShot",
]
