"""Data files, tokenizers, the token cache and the order of samples."""
