description: Teach a chat model your preferences with DPO and LoRA
recipe: llm
config:
  # data:
  #   train: preferences.json  # rows with a chosen and a rejected answer
  objective: dpo
  dpo:
    beta: 0.1
  model:
    context: 2048
    lora:
      dropout: 0.0             # the rank follows the adapter of init_from, and otherwise is 16
  train:
    init_from: HuggingFaceTB/SmolLM2-135M-Instruct    # a Hugging Face name, a folder or a run
    epochs: 1
    batch_size: 8
    log_every: 5
  optim:
    lr: 2e-5
    schedule: linear
