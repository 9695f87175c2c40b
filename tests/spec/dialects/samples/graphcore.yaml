defaults: &defaults
  learning_rate: 3e-4
  wandb: False
small: &small
  <<: *defaults
  batch_size: 2
  gradient_accumulation: 4
  replication_factor: 1
  layers_per_ipu: [0, 1, 1]
large:
  <<: *small
  replication_factor: 4
