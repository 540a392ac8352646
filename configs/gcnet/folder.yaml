# A custom dataset: heatbox fit --config gcnet/folder --data.root my_photos
model:
  class_path: lightning_modules.GCNet
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    optimizer: sgd
    lr: 0.003
    weight_decay: 0.0
data:
  class_path: datamodules.Folder
  init_args:
    batch_size: 8
    epoch_images: 1000
trainer:
  max_epochs: 1
  gradient_clip_val: 0.3
stages:
  classifier:
    model:
      class_path: lightning_modules.CAM
      init_args:
        backbone: mobilenetv3_large_100.ra_in1k
        image_size: 192
        threshold: paper
        lr: 0.03
        weight_decay: 0.02
    data:
      init_args:
        batch_size: 64
        zoom: 1.143
        augment:
          HorizontalFlip: {}
        views: 2
    trainer:
      max_epochs: 20
      check_val_every_n_epoch: 20
  generator:
    config: gcnet/generator
