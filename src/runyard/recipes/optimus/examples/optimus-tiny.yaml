description: A small sentence VAE, from scratch, that trains in minutes on a CPU
recipe: optimus
config:
  data:
    # train: sentences.txt     # one sentence a line
    vocab_size: 2048           # of a tokenizer that is trained on the data
  model:
    layers: 2
    width: 128
    heads: 4
    dropout: 0
    latent_size: 32
    beta: 0.5
    dim_target_kl: 0.5
    ratio_zero: 0.25
    ratio_increase: 0.25
  train:
    steps: 1500
    batch_size: 64
    log_every: 50
  optim:
    name: muon
    lr: 4e-3
    schedule: trapezoid
    warmup_steps: 30
    beta2: 0.95
  eval:
    draws: 10                  # the original takes 100
