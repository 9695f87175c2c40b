"""Finds the rank that failed or hangs."""
