# A small detector and classifier from scratch on synthetic scenes: no download.
model:
  class_path: lightning_modules.GCNet
  init_args:
    backbone: resnet10t
    pretrained: false
    frozen: false
    cut: 2
    image_size: 96
    optimizer: adamw
    lr: 0.01
    backbone_lr: 0.003
data:
  class_path: datamodules.Scenes
  init_args:
    batch_size: 16
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 3
stages:
  classifier:
    config: cam/scenes
    model.image_size: 64
    data.batch_size: 16
    trainer.max_epochs: 4
  generator:
    config: gcnet/generator
