"""Whole models that several recipes use."""
