"""ViLBERT (Lu et al., 2019) for visual question answering."""
