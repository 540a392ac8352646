# Dense SIFT visual words on synthetic scenes: no download.
model:
  class_path: lightning_modules.BagOfFeatures
  init_args:
    image_size: 96
    patch: 12
    words: 256
    optimizer: adamw
    lr: 0.1
    weight_decay: 0.01
data:
  class_path: datamodules.Scenes
trainer:
  max_epochs: 4
