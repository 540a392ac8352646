# Runs anywhere, with no download: `heatbox sweep sweeps/cam_scenes`, or `wandb sweep` this file.
name: cam_scenes
project: heatbox
method: bayes
run_cap: 12
metric:
  name: val/max_box_acc_v2
  goal: maximize
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.1
  model.backbone_lr:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.03
  model.pooling:
    values: [avg, max]
  model.positive_weights:
    values: [true, false]
early_terminate:
  type: hyperband
  min_iter: 1
  eta: 2
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=cam/scenes
  - --config=overlays/tiny
  - --checkpoints.monitor=val/max_box_acc_v2
  - ${args}
