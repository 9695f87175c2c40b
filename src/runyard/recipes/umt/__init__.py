"""Unsupervised translation (Lample et al., 2018): denoising and back-translation."""
