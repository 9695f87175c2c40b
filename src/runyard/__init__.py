"""From one job file to a result."""
