# A multi-label linear head on cached features of a frozen ResNet-50: minutes on two cores.
model:
  class_path: lightning_modules.CAM
  init_args:
    backbone: resnet50.a1_in1k
    image_size: 320
    output_stride: 16
    pooling: max
    positive_weights: true
    lr: 0.003
    weight_decay: 0.03
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.25
    batch_size: 64
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 30
