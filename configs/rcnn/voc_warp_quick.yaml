# The paper's warping, SVMs and ridge regression without fine-tuning, scaled down for a CPU.
model:
  class_path: lightning_modules.RCNN
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    regions: warp
    warp_size: 96
    image_size: 448
    proposals: 300
    finetune: false
    layer: backbone
    scorer: svm
    regression: ridge
    nms_iou: 0.3
    voting: false
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.02
    batch_size: 4
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
  limit_train_batches: 60
