description: Tune all weights of a chat model on your conversations
recipe: llm
config:
  # data:
  #   train: chat.jsonl        # messages, ShareGPT, Alpaca, or prompts and completions
  objective: sft               # or text, to train on every token
  model:
    context: 2048
  train:
    init_from: HuggingFaceTB/SmolLM2-135M-Instruct    # a Hugging Face name, a folder or a run
    epochs: 1
    batch_size: 16
    log_every: 5
  optim:
    lr: 2e-5
    schedule: linear
