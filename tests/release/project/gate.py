"""Holds a run back while a file beside the home names it, so that it can be interrupted at a known place."""

import os
from pathlib import Path


def is_held():
    home, run = os.environ.get("RUNYARD_HOME"), os.environ.get("RUNYARD_RUN_ID")
    return bool(home) and Path(home).with_name(f"hold-{run}").exists()
