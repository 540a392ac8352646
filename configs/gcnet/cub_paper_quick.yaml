# The paper's head, mask and loss weights, on ResNet-18s that two cores can train in minutes.
model:
  class_path: lightning_modules.GCNet
  init_args:
    backbone: resnet18.a1_in1k
    frozen: false
    image_size: 128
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
  max_epochs: 3
stages:
  classifier:
    model:
      class_path: lightning_modules.CAM
      init_args:
        backbone: resnet18.a1_in1k
        image_size: 128
        threshold: paper
        lr: 0.03
        weight_decay: 0.003
    data:
      init_args:
        batch_size: 64
        views: 2
    trainer:
      max_epochs: 20
      check_val_every_n_epoch: 20
  generator:
    config: gcnet/generator
