# A custom dataset: 15 classes or more, with 6 images each. Otherwise as relation/cub_quick.
model:
  class_path: lightning_modules.Relation
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    frozen: true
    pool: true
    image_size: 224
    relation_width: 768
    lr: 0.00003
data:
  class_path: datamodules.FolderEpisodes
  init_args:
    epoch_episodes: 100
trainer:
  max_epochs: 3
