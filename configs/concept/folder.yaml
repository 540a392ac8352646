# Custom captions: --data.root my_photos --data.phrases '[red bus, snow]'
model:
  class_path: lightning_modules.Probe
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    image_size: 320
    positive_weights: true
data:
  class_path: datamodules.Captions
  init_args:
    batch_size: 64
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
