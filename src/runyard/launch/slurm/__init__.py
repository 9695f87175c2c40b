"""The Slurm backend. `backend` runs where runs are submitted, and `allocation` inside each job."""
