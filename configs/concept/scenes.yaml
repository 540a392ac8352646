# Two phrases from the captions of synthetic scenes. It downloads a MobileNetV3 (22 MB).
model:
  class_path: lightning_modules.Probe
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    cut: 2
    image_size: 128
data:
  class_path: datamodules.CaptionedScenes
  init_args:
    phrases: [round dots, crossed lines]
    max_objects: 2
    batch_size: 64
trainer:
  max_epochs: 2
