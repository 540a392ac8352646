# A slim BagNet-17 from scratch on synthetic scenes: no download.
model:
  class_path: lightning_modules.BagNet
  init_args:
    patch: 17
    image_size: 96
    widths: [8, 16, 32, 32]
    depths: [1, 1, 1, 1]
    expansion: 2
    optimizer: adamw
    lr: 0.01
    backbone_lr: 0.01
    weight_decay: 0.05
    label_smoothing: 0.1
data:
  class_path: datamodules.Scenes
  init_args:
    batch_size: 32
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 6
