description: Guess a word's language
recipe: languages:Languages
config:
  data: {train: words.txt, valid_fraction: 0.2}
  model: {width: 64, dropout: 0.3}
  train: {epochs: 12, batch_size: 16}
  optim: {lr: 3e-3, schedule: cosine, weight_decay: 0.1}
