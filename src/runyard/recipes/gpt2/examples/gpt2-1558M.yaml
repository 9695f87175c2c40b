description: GPT-2 1558M (1,557,611,200 parameters) from scratch
recipe: gpt2
config:
  # data:
  #   train: corpus.tok16      # token files, text, JSON Lines or Parquet; a path, a glob or a URL
  model:
    layers: 48
    width: 1600
    heads: 25
    context: 1024
  train:
    steps: 300000
    batch_size: 8
    micro_batch_size: auto
    activation_checkpointing: true
  optim:
    name: adafactor
    lr: 2.5e-4                 # relative to each tensor's size
    schedule: cosine
    weight_decay: 0.01
