description: ViLBERT at full size (238M parameters), from BERT, on VQA v2 with a detector's regions
recipe: vilbert
config:
  data:
    # vqa/ holds VQA v2's zips of questions and annotations, and COCO's pictures in folders or zips.
    train: [vqa/balanced_real_train, "vqa/balanced_real_val[1000:]"]
    valid: "vqa/balanced_real_val[:1000]"
    regions: detector
  model:
    text: bert-base-uncased
  train:
    epochs: 50
    batch_size: 256
    micro_batch_size: 64
    log_every: 100
    eval_every: epoch
  optim:
    lr: 4e-5
    groups:
      - patterns: ['^embeddings\.', '^encoder\.layers1\.', '^t_pooler\.']
        lr_multiple: 0.1
    schedule: linear
    warmup_steps: 1286
    first_update: 1
    weight_decay: 0.01
    decay_vectors: true
    epsilon_style: tensorflow
    clip: null
