# Custom VOC, COCO, YOLO or CSV boxes: heatbox fit --config rcnn/folder --data.root my_photos
model:
  class_path: lightning_modules.RCNN
  init_args:
    image_size: 518
    search_size: 640
    detections: 300
data:
  class_path: datamodules.Folder
  init_args:
    keep_empty: true
    batch_size: 4
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
stages:
  finetune:
    model: lightning_modules.RegionTuning
    model.sampled: 96
    data.epoch_images: 200
    trainer.max_epochs: 15
    trainer.check_val_every_n_epoch: 15
