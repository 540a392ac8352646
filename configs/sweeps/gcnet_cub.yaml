# The loss weights of gcnet/cub_quick. Trials reuse cached features. Set CUB_ROOT to the dataset.
name: gcnet_cub
project: heatbox
method: bayes
run_cap: 10
metric:
  name: val/max_box_acc_v2
  goal: maximize
parameters:
  model.area_weight:
    distribution: log_uniform_values
    min: 1.0
    max: 10.0
  model.object_weight:
    distribution: log_uniform_values
    min: 0.25
    max: 4.0
  model.background_weight:
    distribution: log_uniform_values
    min: 0.25
    max: 4.0
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=gcnet/cub_quick
  - --data.root=${envvar:CUB_ROOT}
  - ${args}
