"""This machine: its hardware, processes and signals."""
