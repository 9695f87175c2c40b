description: A small character-level GPT that trains in seconds on a CPU
recipe: gpt2
config:
  data:
    # train: book.txt          # a text file, a folder of them or a glob
    tokenizer: chars           # or bytes, bpe, gpt2
  model:
    layers: 2
    width: 128
    heads: 4
    context: 64
    positions: rotary
    norm: rms
    qk_norm: true
    activation: relu2
    token_shift: true
    bias: false
    tie_embeddings: false
  train:
    steps: 150                 # more steps give better text
    batch_size: 32
  optim:
    name: muon
    lr: 0.01
    schedule: trapezoid
    momentum: 0.85
    beta2: 0.95
