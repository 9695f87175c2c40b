targets:
  small: {backend: slurm, partition: main, time: 10m, poll_interval: 0.5}
  closed: {backend: slurm, partition: closed, time: 10m, poll_interval: 0.5}
