"""Fine-tunes a causal language model of `transformers`, wholly or with LoRA."""
