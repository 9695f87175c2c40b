description: The English-French Transformer of UnsupervisedMT's README, prepared from raw text
recipe: umt
config:
  data:
    langs: [en, fr]
    # train: news.XX           # the original took 10 million News Crawl sentences of each language
    # valid: newstest2013.XX
    # test: newstest2014.XX
    merges: 60000
  model:
    layers: 4
    private_encoder_layers: 1
    private_decoder_layers: 1
    width: 512
    heads: 8
  # Embeddings are learned from the text. For fastText's, as in the original: embeddings.files=all.en-fr.vec
  objectives:
    denoise:
      weight: "0:1,100000:0.1,300000:0"
      shuffle: 3
      dropout: 0.1
      blank: 0.2
    pivot:
      weight: 1
  train:
    batch_size: 32
    epoch_size: 500000
    epochs: 100000             # so it ends by its patience
    eval_every: 3907           # one epoch
    checkpoint_every: 3907
    log_every: 50
    metric: bleu_en_fr
    patience: 10
  optim:
    name: adam
    lr: 0.0001
    beta1: 0.5
    clip: 5
