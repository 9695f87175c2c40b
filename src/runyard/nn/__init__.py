"""Attention, transformer blocks, GPT-2, the loss and cached decoding."""
