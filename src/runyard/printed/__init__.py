"""Reads metrics out of the text that a training program prints."""
