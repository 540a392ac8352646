# Conv-4 from scratch at 84 pixels, for a GPU. An ImageNet backbone has seen the test classes.
model:
  class_path: lightning_modules.Relation
data:
  class_path: datamodules.MiniImageNet
  init_args:
    queries: 15
    epoch_episodes: 5000
    evaluate: [[5, 1], [5, 5]]
    evaluation_queries: 15
    val_episodes: 600
    test_episodes: 600
    zoom: 1.143
    augment:
      HorizontalFlip: {}
      ColorJitter: {}
trainer:
  max_epochs: 40
