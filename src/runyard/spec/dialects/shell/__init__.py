"""Finds the Python command that a shell script would end with, without running any of the script."""

from runyard.spec.dialects.shell.reader import LaunchScript, read_launch_script
from runyard.spec.dialects.shell.variables import Word

__all__ = ["LaunchScript", "Word", "read_launch_script"]
