description: A small text-to-image model that learns to draw coloured shapes on a CPU
recipe: dalle
config:
  data:
    # train: pictures/         # a folder or zip of pictures with same-named .txt captions, or COCO's folder
    shapes: 10000              # drawn when there is no data.train
    image_size: 32
    vocab_size: 512
  image_tokenizer:             # trained first, as a run of its own, and then reused
    patch: 4
    codes: 1024
    width: 64
    steps: 500
  model:
    layers: 4
    width: 64
    heads: 4
    head_size: 16
    attention: [axial_row, axial_col, conv_like, full]
    text_length: 12
  train:
    steps: 1200
    batch_size: 32
    log_every: 50
    eval_every: 400
  optim:
    name: muon
    lr: 0.01
    schedule: trapezoid
    clip: 1.0
    beta2: 0.95
  eval:
    top_p: 0.9
