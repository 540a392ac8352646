# Refines ResNet-50's own heatmaps. Nothing is trained, so validation images alone are enough.
model:
  class_path: lightning_modules.Affinity
  init_args:
    classifier: resnet50.a1_in1k
data:
  class_path: datamodules.ImageNet
