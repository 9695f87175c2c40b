"""Finds the Python command that a shell script would end with, without running any of the script."""

from runyard.spec.launch_script.reader import LaunchScript, read_launch_script
from runyard.spec.launch_script.words import Word

__all__ = ["LaunchScript", "Word", "read_launch_script"]
