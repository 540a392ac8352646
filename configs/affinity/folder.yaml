# A custom dataset: heatbox fit --config affinity/folder --data.root my_photos
model:
  class_path: lightning_modules.Affinity
data:
  class_path: datamodules.Folder
  init_args:
    epoch_images: 1000
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 6
