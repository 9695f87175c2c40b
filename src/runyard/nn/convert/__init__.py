"""Reads other libraries' weights into runyard's models."""
