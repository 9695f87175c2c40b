"""The training loop, one step, and checkpoints."""
