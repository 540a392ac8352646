# SVMs on synthetic scenes. It downloads a MobileNetV3 (22 MB).
model:
  class_path: lightning_modules.Probe
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    cut: 2
    image_size: 128
data:
  class_path: datamodules.Scenes
  init_args:
    batch_size: 64
trainer:
  max_epochs: 2
