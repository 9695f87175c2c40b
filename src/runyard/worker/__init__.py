"""The process that computes. It is started, never imported."""
