"""Finds, reads, writes and holds weights."""
