# A custom dataset: heatbox fit --config cam/folder --data.root my_photos
model:
  class_path: lightning_modules.CAM
  init_args:
    backbone: resnet50.a1_in1k
    output_stride: 16
    pooling: max
    positive_weights: true
    lr: 0.003
    weight_decay: 0.03
data:
  class_path: datamodules.Folder
  init_args:
    batch_size: 64
    epoch_images: 500
    zoom: 1.143
    augment:
      HorizontalFlip: {}
    views: 2
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 10
