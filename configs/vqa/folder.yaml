# VQA's JSON files and their images: heatbox fit --config vqa/folder --data.root VQA
model:
  class_path: lightning_modules.VQA
  init_args:
    backbone: mobilenetv3_large_100.ra_in1k
data:
  class_path: datamodules.VQAFiles
  init_args:
    batch_size: 64
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
