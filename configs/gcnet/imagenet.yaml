# A lightweight head on a frozen DINOv2, with a pretrained ResNet-50, for one or more GPUs.
model:
  class_path: lightning_modules.GCNet
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    classifier: resnet50.a1_in1k
    selectivity: 0.5
    optimizer: sgd
    lr: 0.003
    weight_decay: 0.0
data:
  class_path: datamodules.ImageNet
  init_args:
    batch_size: 128
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 1
  gradient_clip_val: 0.3
stages:
  generator:
    config: gcnet/generator
