description: Tune a chat model on your conversations with LoRA
recipe: llm
config:
  # data:
  #   train: chat.jsonl        # messages, ShareGPT, Alpaca, or prompts and completions
  model:
    context: 2048
    lora:
      rank: 16
      dropout: 0.05
  train:
    init_from: HuggingFaceTB/SmolLM2-135M-Instruct    # a Hugging Face name, a folder or a run
    epochs: 1
    batch_size: 16
    log_every: 5
  optim:
    lr: 2e-4
    schedule: linear
