# The paper's settings: two fine-tuned VGG-16s, for a GPU. Uses a cosine schedule.
model:
  class_path: lightning_modules.GCNet
  init_args:
    backbone: vgg16.tv_in1k
    frozen: false
    head: pooled
    generator: arctan
    optimizer: adamw
    lr: 0.001
    backbone_lr: 0.0001
    weight_decay: 0.0
data:
  class_path: datamodules.CUB
  init_args:
    batch_size: 32
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 200
stages:
  classifier:
    model:
      class_path: lightning_modules.CAM
      init_args:
        backbone: vgg16.tv_in1k
        frozen: false
        head: conv
        threshold: paper
        lr: 0.01
        weight_decay: 0.0005
    trainer:
      max_epochs: 200
    checkpoints:
      monitor: val/top1
  generator:
    config: gcnet/generator
