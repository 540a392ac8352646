# A small network from scratch on synthetic scenes: no download.
model:
  class_path: lightning_modules.RCNN
  init_args:
    backbone: resnet10t
    pretrained: false
    frozen: false
    cut: 2
    image_size: 96
    proposals: 150
    search_size: 128
    head_channels: 16
    grid: 4
    width: 128
    dropout: 0
    detections: 20
data:
  class_path: datamodules.Scenes
  init_args:
    max_objects: 3
    batch_size: 16
trainer:
  max_epochs: 2
stages:
  finetune:
    model: lightning_modules.RegionTuning
    model.sampled: 16
    model.lr: 0.003
    model.backbone_lr: 0.003
    data.batch_size: 8
    trainer.max_epochs: 4
    trainer.check_val_every_n_epoch: 4
