# SVMs for VOC's labels, on a frozen MobileNetV3.
model:
  class_path: lightning_modules.Probe
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    image_size: 320
    positive_weights: true
data:
  class_path: datamodules.VOC
  init_args:
    val_fraction: 0.1
    batch_size: 64
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
