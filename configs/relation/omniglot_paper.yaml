# The paper's network, loss, learning rate, 20-way 1-shot episodes and evaluation, for a GPU.
model:
  class_path: lightning_modules.Relation
  init_args:
    image_size: 28
    look: grey
    objective: squared_error
    transductive: true
    weight_decay: 0.0
    warmup: 0.0
data:
  class_path: datamodules.Omniglot
  init_args:
    ways: 20
    queries: 10
    epoch_episodes: 5000
    evaluate: [[5, 1], [5, 5], [20, 1], [20, 5]]
    batch_size: 256
trainer:
  max_epochs: 200
  gradient_clip_val: 0.5
