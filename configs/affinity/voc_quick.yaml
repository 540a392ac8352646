# Lightweight heads on cached features of a frozen DINOv2-S: minutes on two cores.
model:
  class_path: lightning_modules.Affinity
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.1
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 6
