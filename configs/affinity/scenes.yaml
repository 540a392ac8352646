# Synthetic scenes, at a small size. It downloads DINOv2-S (88 MB).
model:
  class_path: lightning_modules.Affinity
  init_args:
    image_size: 168
data:
  class_path: datamodules.Scenes
  init_args:
    train_images: 600
trainer:
  max_epochs: 4
