# Conv-4 from scratch at 84 pixels, for a GPU. No pretraining can leak the test classes.
model:
  class_path: lightning_modules.Relation
data:
  class_path: datamodules.CUBEpisodes
  init_args:
    queries: 16
    epoch_episodes: 2000
    evaluate: [[5, 1], [5, 5]]
    evaluation_queries: 16
    val_episodes: 600
    test_episodes: 600
    zoom: 1.143
    augment:
      HorizontalFlip: {}
      ColorJitter: {}
trainer:
  max_epochs: 30
