# SVMs on a frozen MobileNetV3: under a minute on two cores.
model:
  class_path: lightning_modules.Probe
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    positive_weights: true
    cost: 0.03
data:
  class_path: datamodules.CUB
  init_args:
    batch_size: 64
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
