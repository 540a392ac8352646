# The paper's head on a fine-tuned ResNet-50, for one or more GPUs.
model:
  class_path: lightning_modules.CAM
  init_args:
    backbone: resnet50.a1_in1k
    frozen: false
    output_stride: 16
    head: conv
    positive_weights: true
    optimizer: adamw
    lr: 0.001
    backbone_lr: 0.00005
    weight_decay: 0.05
    label_smoothing: 0.1
data:
  class_path: datamodules.ImageNet
  init_args:
    batch_size: 128
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 10
