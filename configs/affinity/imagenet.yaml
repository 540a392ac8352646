# Heads trained on all of ImageNet, for one or more GPUs.
model:
  class_path: lightning_modules.Affinity
  init_args:
    head_channels: 512
    lr: 0.001
data:
  class_path: datamodules.ImageNet
  init_args:
    batch_size: 128
    cache: false
trainer:
  max_epochs: 2
