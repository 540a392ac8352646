# A head on cached feature maps of a frozen DINOv2-S: minutes on two cores.
model:
  class_path: lightning_modules.RCNN
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.1
    batch_size: 4
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
stages:
  finetune:
    model: lightning_modules.RegionTuning
    trainer.max_epochs: 20
    trainer.check_val_every_n_epoch: 20
