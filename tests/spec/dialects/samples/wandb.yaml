program: train.py
method: grid
metric:
  name: loss
  goal: minimize
parameters:
  rate:
    values: [0.1, 0.01]
  name:
    value: tagger
  depth:
    min: 1
    max: 2
early_terminate:
  type: hyperband
  min_iter: 2
