# ResNet-50's own classifier. Nothing is trained, so validation images alone are enough.
model:
  class_path: lightning_modules.CAM
  init_args:
    backbone: resnet50.a1_in1k
    head: stock
data:
  class_path: datamodules.ImageNet
