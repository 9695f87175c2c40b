"""This machine's queue and its reservations."""
