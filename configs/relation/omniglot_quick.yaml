# Omniglot by the Vinyals split, in minutes on two cores.
model:
  class_path: lightning_modules.Relation
  init_args:
    image_size: 26  # at 28 pixels, Conv-4's pooling would drop the last two
    look: ink
    widths: [32, 64, 64, 64]
    hidden: 64
    cosine_weight: 1.0
    lr: 0.006
    weight_decay: 0.05
data:
  class_path: datamodules.Omniglot
  init_args:
    mirrors: true
    distortion: 1.0
    kin: 4
    ways: 32
    queries: 2
    epoch_episodes: 2000
    evaluate: [[5, 1], [5, 5], [20, 1], [20, 5]]
    test_episodes: 2000
    batch_size: 256
trainer:
  max_epochs: 4
