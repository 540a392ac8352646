"""The options of `fit` whose values are paths, named as on the command line."""

DATA_SOURCE_OPTIONS = ("data.root", "data.labels", "data.lists", "data.attributes")
DATA_PATH_OPTIONS = (*DATA_SOURCE_OPTIONS, "data.val_classes", "data.test_classes")
WEIGHT_OPTIONS = ("model.weights", "model.classifier", "model.finetuned", "model.generator_run")
NAME_OR_PATH_OPTIONS = ("model.classifier",)  # may also be a timm name
