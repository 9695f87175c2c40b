"""DALL-E (Ramesh et al., 2021), as Graphcore's miniDALL-E has it: from a caption to a picture."""
