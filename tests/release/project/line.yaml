recipe: line:Line
resources: {cpus: 1}
config:
  data: {train: points.txt, valid_fraction: 0.2}
  train: {steps: 60, batch_size: 8, precision: fp32, eval_every: 20, checkpoint_every: 20}
  optim: {lr: 0.03}
