# A relation module on the class token of a frozen DINOv2-S: minutes on two cores.
model:
  class_path: lightning_modules.Relation
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    frozen: true
    pool: true
    image_size: 224
    relation_width: 768
    lr: 0.00003  # the module starts as a distance, and would overfit the few training classes
data:
  class_path: datamodules.CUBEpisodes
  init_args:
    ways: 10
    queries: 3
    epoch_episodes: 100
    evaluate: [[5, 1], [5, 5]]
    evaluation_queries: 15
trainer:
  max_epochs: 3
