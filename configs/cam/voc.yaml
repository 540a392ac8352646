# Multi-label CAM on a fine-tuned ResNet-50, for a GPU. Add --data.year 2012 for that edition.
model:
  class_path: lightning_modules.CAM
  init_args:
    backbone: resnet50.a1_in1k
    frozen: false
    image_size: 448
    output_stride: 16
    positive_weights: true
    optimizer: adamw
    lr: 0.003
    backbone_lr: 0.0001
    weight_decay: 0.05
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.1
    batch_size: 16
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 10
