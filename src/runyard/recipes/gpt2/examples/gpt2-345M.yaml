description: GPT-2 345M (354,823,168 parameters) from scratch
recipe: gpt2
config:
  # data:
  #   train: corpus.tok16      # token files, text, JSON Lines or Parquet; a path, a glob or a URL
  model:
    layers: 24
    width: 1024
    heads: 16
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
