"""Fine-tunes an encoder of `transformers` to give texts their labels."""
