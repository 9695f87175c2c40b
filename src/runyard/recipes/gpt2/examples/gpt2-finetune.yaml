description: Fine-tune OpenAI's GPT-2 (124M parameters) on your text
recipe: gpt2
config:
  # data:
  #   train: book.txt          # a text file, a folder of them or a glob
  model:
    context: 256               # up to 1024; the other sizes and the tokenizer follow init_from
  train:
    init_from: openai-community/gpt2
    steps: 100
    batch_size: 4
    log_every: 5
  optim:
    name: adamw
    lr: 1e-4
    schedule: cosine
    warmup_steps: 5
    weight_decay: 0.01
