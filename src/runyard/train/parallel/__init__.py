"""Process groups, FSDP and pipeline stages."""
