# The larger DINOv2-B on a finer grid, for a GPU.
model:
  class_path: lightning_modules.Affinity
  init_args:
    backbone: vit_base_patch14_reg4_dinov2.lvd142m
    image_size: 448
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.1
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 6
