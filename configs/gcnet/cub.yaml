# The head of gcnet/cub_quick on a finer grid, with a fine-tuned ResNet-50, for a GPU.
model:
  class_path: lightning_modules.GCNet
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    image_size: 336
    optimizer: sgd
    lr: 0.003
    weight_decay: 0.0
data:
  class_path: datamodules.CUB
  init_args:
    batch_size: 32
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 3
  gradient_clip_val: 0.3
stages:
  classifier:
    config: cam/cub
    checkpoints:
      monitor: val/top1
  generator:
    config: gcnet/generator
