name: lr{optim.lr}-seed{train.seed}
recipe: gpt2                                 # or command: python train.py --lr {optim.lr}
config:
  data: {train: book.txt}
  model: {layers: 4, width: 256, heads: 4, context: 128}
  train: {steps: 2000, batch_size: 32}
sweep:
  parameters: {optim.lr: [1e-4, 3e-4], train.seed: [1, 2]}
  metric: valid/loss
