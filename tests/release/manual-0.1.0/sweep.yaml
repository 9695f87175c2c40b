program: train.py
method: grid
parameters:
  lr: {values: [0.1, 0.01]}
