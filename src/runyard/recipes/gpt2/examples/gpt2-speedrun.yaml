description: One small block with n-gram embeddings, which learns the spelling of a text in a second or two
recipe: gpt2
config:
  data:
    # train: book.txt          # a text file, a folder of them or a glob
    tokenizer: chars
  model:
    layers: 1
    width: 32
    heads: 1
    context: 64
    ngrams: 4
    positions: rotary
    norm: rms
    qk_norm: true
    activation: relu2
    token_shift: true
    bias: false
    tie_embeddings: false
  train:
    steps: 90
    batch_size: 32
  optim:
    name: muon
    lr: 0.02
    schedule: trapezoid
    momentum: 0.75
    beta1: 0.8
    beta2: 0.95
