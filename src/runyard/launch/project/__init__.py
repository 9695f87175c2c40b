"""The user's code: its snapshot, the working copy and fingerprints."""
