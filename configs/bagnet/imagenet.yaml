# BagNet-33 from scratch, for four GPUs.
model:
  class_path: lightning_modules.BagNet
  init_args:
    lr: 0.1
    backbone_lr: 0.1
    label_smoothing: 0.1
data:
  class_path: datamodules.ImageNet
  init_args:
    batch_size: 64
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 90
