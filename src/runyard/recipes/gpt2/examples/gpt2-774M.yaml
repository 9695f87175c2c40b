description: GPT-2 774M (774,030,080 parameters) from scratch
recipe: gpt2
config:
  # data:
  #   train: corpus.tok16      # token files, text, JSON Lines or Parquet; a path, a glob or a URL
  model:
    layers: 36
    width: 1280
    heads: 20
    context: 1024
  train:
    steps: 500000
    batch_size: 8
    micro_batch_size: auto
    activation_checkpointing: true
  optim:
    name: adamw
    lr: 2.5e-4
    schedule: cosine
    weight_decay: 0.01
