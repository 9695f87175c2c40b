"""One job's command line, variables, mounts, container and log, and calls to the worker."""
