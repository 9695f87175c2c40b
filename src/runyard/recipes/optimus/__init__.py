"""Optimus (Li et al., 2020): a variational autoencoder of sentences, from BERT and GPT-2."""
