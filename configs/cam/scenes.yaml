# A small network from scratch on synthetic scenes: no download, about a minute on two cores.
model:
  class_path: lightning_modules.CAM
  init_args:
    backbone: resnet10t
    pretrained: false
    frozen: false
    cut: 2
    image_size: 96
    optimizer: adamw
    lr: 0.01
    backbone_lr: 0.003
    weight_decay: 0.05
    label_smoothing: 0.1
    positive_weights: true
data:
  class_path: datamodules.Scenes
  init_args:
    batch_size: 32
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 6
