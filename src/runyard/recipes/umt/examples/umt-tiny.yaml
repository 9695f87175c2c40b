description: Learns to translate short sentences from unrelated text in each language, in minutes on a CPU
recipe: umt
config:
  data:
    langs: [en, fr]
    # train: train.XX          # text in each language, one sentence a line; XX stands for the language
    # valid: valid.XX          # translations of each other, line by line; used for scores only
    tokenizer: words
    lowercase: true
    min_count: 2
    max_vocab: 10000
    max_length: 60
  model:
    layers: 2
    width: 128
    heads: 4
    pre_norm: true
    final_norm: true
    share_embeddings: false    # a vocabulary for each language
    share_output: false
    tie_encoder_decoder: true
    tie_output: true
    language_vectors: true
    frequency_bias: true
    label_smoothing: 0.1
  embeddings:
    lr_multiple: 0.25
  objectives:
    denoise: {shuffle: 3, dropout: 0.1, blank: 0.1}
    pivot: {word_by_word_steps: 90}
  decode:
    unknown: false
  train:
    steps: 300                 # more steps translate better
    batch_size: 32
    log_every: 20
    eval_every: null
  optim:
    name: muon
    lr: 0.003
    schedule: trapezoid
    warmup_steps: 10
    beta2: 0.98
    clip: 5
