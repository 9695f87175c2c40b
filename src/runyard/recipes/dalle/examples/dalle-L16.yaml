description: Graphcore's miniDALL-E L16 for COCO, with 93.6M parameters, on one GPU
recipe: dalle
config:
  data:
    # train: data/COCO         # holds train2017/ and annotations/captions_train2017.json
    image_size: 256
    vocab_size: 8192
    skip_bad_images: true
  image_tokenizer:             # or `source: last.ckpt` alone, for a taming-transformers VQGAN
    patch: 16
    codes: 1024
    width: 256
    steps: 20000
  model:
    layers: 16
    width: 512
    heads: 16
    head_size: 64
    text_length: 80
    attention: [axial_row, axial_row, axial_col, axial_row, axial_row, axial_row, axial_col, axial_row,
                axial_row, axial_row, axial_col, full, axial_row, axial_row, axial_col, full]
  train:
    epochs: 200
    batch_size: 24
    micro_batch_size: auto
    eval_every: epoch
    checkpoint_every: 5000
  optim:
    lr: 3e-4
    plateau: true
  eval:
    top_k: 92
