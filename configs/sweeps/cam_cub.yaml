# The head of cam/cub_quick. Trials reuse cached features. Set CUB_ROOT to the dataset.
name: cam_cub
project: heatbox
method: bayes
run_cap: 10
metric:
  name: val/top1_loc
  goal: maximize
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.03
  model.weight_decay:
    distribution: log_uniform_values
    min: 0.001
    max: 0.3
  model.dropout:
    values: [0.0, 0.25, 0.5]
early_terminate:
  type: hyperband
  min_iter: 1
  eta: 3
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=cam/cub_quick
  - --data.root=${envvar:CUB_ROOT}
  - ${args}
