# relation/omniglot_quick, on the validation alphabets. Set OMNIGLOT_ROOT to the dataset.
name: relation_omniglot
project: heatbox
method: bayes
run_cap: 12
metric:
  name: val/accuracy_20way_1shot
  goal: maximize
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.02
  model.cosine_weight:
    values: [0.0, 0.5, 1.0, 2.0]
  data.distortion:
    distribution: uniform
    min: 0.5
    max: 1.5
  data.kin:
    values: [1, 2, 4, 8]
program: heatbox_cli
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=relation/omniglot_quick
  - --data.root=${envvar:OMNIGLOT_ROOT}
  - ${args}
