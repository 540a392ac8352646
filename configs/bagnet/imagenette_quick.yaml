# A slim BagNet-33 from scratch, on a CPU.
model:
  class_path: lightning_modules.BagNet
  init_args:
    image_size: 96
    widths: [16, 32, 64, 128]
    depths: [1, 1, 1, 1]
    expansion: 2
    optimizer: adamw
    lr: 0.005
    backbone_lr: 0.005
    weight_decay: 0.2
    label_smoothing: 0.1
data:
  class_path: datamodules.ImageNet
  init_args:
    val_fraction: 0.1
    batch_size: 32
    zoom: 1.25
    augment:
      HorizontalFlip: {}
      Affine: {scale: [0.85, 1.3], rotate: [-10, 10], keep_ratio: true, border_mode: 4, p: 0.7}
      RandomBrightnessContrast: {}
trainer:
  max_epochs: 80
  check_val_every_n_epoch: 10
