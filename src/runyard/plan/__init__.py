"""From a file and overrides to jobs."""
