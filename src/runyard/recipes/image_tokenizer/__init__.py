"""Learns to turn pictures into grids of tokens and back, for `dalle`."""
