"""What a job is, and how it is read from text."""
