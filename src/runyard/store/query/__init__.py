"""Reads many runs: selects, groups, compares and describes them."""
