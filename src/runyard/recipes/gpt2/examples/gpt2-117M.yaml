description: GPT-2 117M (124,439,808 parameters) from scratch
recipe: gpt2
config:
  # data:
  #   train: corpus.tok16      # token files, text, JSON Lines or Parquet; a path, a glob or a URL
  model:
    layers: 12
    width: 768
    heads: 12
    context: 1024
  train:
    steps: 500000
    batch_size: 8
    micro_batch_size: auto
  optim:
    name: adamw
    lr: 2.5e-4
    schedule: cosine
    weight_decay: 0.01
