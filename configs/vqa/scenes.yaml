# Three questions about synthetic scenes. It downloads a MobileNetV3 (22 MB).
model:
  class_path: lightning_modules.VQA
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
    cut: 2
    image_size: 128
    lr: 0.05
data:
  class_path: datamodules.QuestionedScenes
trainer:
  max_epochs: 10
