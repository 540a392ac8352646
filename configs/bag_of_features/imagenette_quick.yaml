# Dense SIFT visual words, at bagnet/imagenette_quick's image size.
model:
  class_path: lightning_modules.BagOfFeatures
  init_args:
    image_size: 96
    patch: 16
    optimizer: adamw
    lr: 0.03
    weight_decay: 0.01
data:
  class_path: datamodules.ImageNet
  init_args:
    val_fraction: 0.1
    batch_size: 64
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
