# CUB's attributes against a frozen DINOv2-S: minutes on two cores.
model:
  class_path: lightning_modules.ZeroShot
  init_args:
    cosine_weight: 1.0
    lr: 0.0003
data:
  class_path: datamodules.CUBAttributes
  init_args:
    batch_size: 64
trainer:
  max_epochs: 10
