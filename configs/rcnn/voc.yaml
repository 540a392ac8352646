# All of VOC 2007's trainval, fine-tuning a DINOv2-B on a GPU.
model:
  class_path: lightning_modules.RCNN
  init_args:
    backbone: vit_base_patch14_reg4_dinov2.lvd142m
    frozen: false
    image_size: 518
    head_channels: 96
    width: 1024
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.05
    batch_size: 8
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
stages:
  finetune:
    model: lightning_modules.RegionTuning
    model.sampled: 128
    model.backbone_lr: 0.00001
    trainer.max_epochs: 16
    trainer.check_val_every_n_epoch: 4
