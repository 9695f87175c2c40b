"""Run folders: records, attempts, status, metrics, checkpoints and snapshots."""
