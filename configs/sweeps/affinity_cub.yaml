# The heads of affinity/cub_quick. Trials reuse cached features. Set CUB_ROOT to the dataset.
name: affinity_cub
project: heatbox
method: bayes
run_cap: 10
metric:
  name: val/top1_loc
  goal: maximize
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 0.0005
    max: 0.02
  model.weight_decay:
    distribution: log_uniform_values
    min: 0.01
    max: 10.0
  model.head_channels:
    values: [64, 128, 256]
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=affinity/cub_quick
  - --data.root=${envvar:CUB_ROOT}
  - ${args}
