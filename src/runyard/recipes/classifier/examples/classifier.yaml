description: Fine-tune an encoder to give texts their labels
recipe: classifier
config:
  data:
    # train: reviews.csv       # CSV, TSV, JSON, JSON Lines or Parquet
    text: text                 # the columns
    label: label
  train:
    init_from: distilbert/distilbert-base-uncased
    epochs: 3
    batch_size: 32
    eval_every: epoch
  optim:
    name: adamw
    lr: 5e-5
    schedule: linear
    warmup_steps: 10
    weight_decay: 0.01
