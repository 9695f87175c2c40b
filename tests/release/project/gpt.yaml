recipe: gpt2
resources: {cpus: 1}
config:
  data: {train: story.txt, tokenizer: chars}
  model: {layers: 1, width: 8, heads: 2, context: 16}
  train: {steps: 120, batch_size: 4, precision: fp32, eval_every: 40, checkpoint_every: 40, previews: false}
  optim: {lr: 3e-3, schedule: cosine, warmup_steps: 5, weight_decay: 0.1}
