description: Optimus at full size (233M parameters), from BERT and GPT-2, as one trial of its SNLI grid
recipe: optimus
config:
  # data:
  #   train: snli/train.txt    # one sentence a line
  #   valid: snli/valid.txt
  model:
    encoder: bert-base-cased
    decoder: gpt2
    latent_size: 32
    beta: 1.0
    dim_target_kl: 0.5
    ratio_zero: 0.5
    ratio_increase: 0.25
  train:
    epochs: 20
    batch_size: 40
    seed: 42
    log_every: 100
    checkpoint_every: 2000
  optim:
    lr: 5e-5
    schedule: linear
    epsilon_style: tensorflow
