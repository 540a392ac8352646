# A custom dataset, with a table of class attributes as --data.attributes.
model:
  class_path: lightning_modules.ZeroShot
  init_args:
    cosine_weight: 1.0
    lr: 0.0003
data:
  class_path: datamodules.FolderAttributes
  init_args:
    batch_size: 64
    epoch_images: 1000
trainer:
  max_epochs: 10
