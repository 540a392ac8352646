# Synthetic characters: no download, under a minute on two cores.
model:
  class_path: lightning_modules.Relation
  init_args:
    image_size: 26
    look: ink
    widths: [16, 32, 32, 32]
    relation_width: 32
    hidden: 32
    cosine_weight: 1.0
    lr: 0.008
data:
  class_path: datamodules.Glyphs
  init_args:
    mirrors: true
    distortion: 0.5
    ways: 20
    queries: 2
    epoch_episodes: 200
    evaluate: [[5, 1], [5, 5], [20, 1], [20, 5]]
    val_episodes: 100
    batch_size: 256
trainer:
  max_epochs: 3
