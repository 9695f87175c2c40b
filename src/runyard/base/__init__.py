"""Errors, durable files, units and other small things that every package uses."""
