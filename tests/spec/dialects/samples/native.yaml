name: fit-{rate}
description: A small fit
command: [python, fit.py, "--rate={rate}", "{depth}"]
config:
  rate: 3e-4
  depth: 2
sweep:
  parameters:
    rate: [1e-4, 0.5]
resources:
  cpus: 1
env:
  MODE: quick
