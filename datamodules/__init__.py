"""One DataModule per dataset."""

from datamodules.captions import CaptionedScenes, Captions
from datamodules.cub import CUB
from datamodules.few_shot import CUBEpisodes, FolderEpisodes, MiniImageNet
from datamodules.folder import Folder
from datamodules.glyphs import Glyphs
from datamodules.imagenet import ImageNet
from datamodules.images import ImageDataModule
from datamodules.omniglot import Omniglot
from datamodules.questions import QuestionedScenes, VQAFiles
from datamodules.scenes import Scenes
from datamodules.shapes import Shapes
from datamodules.voc import VOC
from datamodules.words import Words
from datamodules.zero_shot import CUBAttributes, FolderAttributes

__all__ = [
    "CUB",
    "VOC",
    "CUBAttributes",
    "CUBEpisodes",
    "CaptionedScenes",
    "Captions",
    "Folder",
    "FolderAttributes",
    "FolderEpisodes",
    "Glyphs",
    "ImageDataModule",
    "ImageNet",
    "MiniImageNet",
    "Omniglot",
    "QuestionedScenes",
    "Scenes",
    "Shapes",
    "VQAFiles",
    "Words",
]
