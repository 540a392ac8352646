# For the tests: reduces a METHOD/scenes recipe to seconds, with enough data to learn from.
model:
  init_args:
    image_size: 64
data:
  init_args:
    train_images: 384
    val_images: 37
    test_images: 41
    batch_size: 16
trainer:
  max_epochs: 3
pictures:
  count: 4
