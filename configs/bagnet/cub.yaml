# The authors' BagNet-33, fine-tuned on a GPU.
model:
  class_path: lightning_modules.BagNet
  init_args:
    pretrained: true
    optimizer: adamw
    lr: 0.001
    backbone_lr: 0.0001
    weight_decay: 0.05
    label_smoothing: 0.1
data:
  class_path: datamodules.CUB
  init_args:
    zoom: 1.143
    augment:
      HorizontalFlip: {}
trainer:
  max_epochs: 30
