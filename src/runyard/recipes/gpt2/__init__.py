"""GPT-2 language modelling, at any size."""
