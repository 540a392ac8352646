# The paper's head on a fine-tuned ResNet-50, for a GPU.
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
    backbone_lr: 0.0001
    weight_decay: 0.05
    label_smoothing: 0.1
data:
  class_path: datamodules.CUB
  init_args:
    batch_size: 32
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 30
