"""Submits jobs, queues them on this machine and supervises them."""
