# Pretrains a learning-driven mask generator on synthetic shapes.
model:
  class_path: lightning_modules.MaskGenerator
  init_args:
    optimizer: adamw
    lr: 0.01
    weight_decay: 0.0
data:
  class_path: datamodules.Shapes
  init_args:
    batch_size: 8
trainer:
  max_epochs: 4
