command: python train.py --lr {lr} --layers {layers}
sweep:
  method: bayes
  parameters:
    lr: {low: 1e-5, high: 1e-2, log: true}
    layers: [2, 4, 8]
  metric: valid/loss
  max_trials: 40
  parallel: 4
  early_stop: {min_step: 200, factor: 3}
