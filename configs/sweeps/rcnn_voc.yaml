# Searches around rcnn/voc_quick. Set VOC_ROOT to the dataset. Trials reuse proposals and features.
name: rcnn_voc
project: heatbox
method: bayes
run_cap: 10
metric:
  name: val/map
  goal: maximize
parameters:
  model.dropout:
    min: 0.0
    max: 0.5
  model.head_channels:
    values: [32, 48, 96]
  model.nms_iou:
    min: 0.3
    max: 0.5
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=rcnn/voc_quick
  - --data.root=${envvar:VOC_ROOT}
  - --data.val_fraction=0.25
  - ${args}
