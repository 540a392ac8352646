# bagnet/imagenette_quick, shortened. Set IMAGENETTE_ROOT to the dataset.
name: bagnet_imagenette
project: heatbox
method: bayes
run_cap: 10
metric:
  name: val/top1
  goal: maximize
parameters:
  model.backbone_lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.02
  model.weight_decay:
    distribution: log_uniform_values
    min: 0.02
    max: 0.5
  model.patch:
    values: [9, 17, 33]
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=bagnet/imagenette_quick
  - --data.root=${envvar:IMAGENETTE_ROOT}
  - --trainer.max_epochs=30
  - ${args}
