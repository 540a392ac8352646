# The authors' BagNet-33. Nothing is trained, so validation images alone are enough.
model:
  class_path: lightning_modules.BagNet
  init_args:
    pretrained: true
    frozen: true
    head: stock
data:
  class_path: datamodules.ImageNet
