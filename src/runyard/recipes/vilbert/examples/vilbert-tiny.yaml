description: A small ViLBERT, from scratch on raw patches, that trains in minutes on a CPU
recipe: vilbert
config:
  data:
    # train: easy-vqa/train    # or JSON Lines of image, question and answers
    shapes: 4000               # without `train`: pictures to draw and ask about
    regions: patches
  model:
    text: null
    layers: 1
    width: 64
    heads: 4
    dropout: 0
  train:
    steps: 2000
    batch_size: 64
    log_every: 100
  optim:
    name: muon
    lr: 4e-3
    schedule: trapezoid
    warmup_steps: 30
    beta2: 0.95
