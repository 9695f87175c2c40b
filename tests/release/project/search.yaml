command: python count.py --by {by}
resources: {cpus: 1}
resume: [--resume]
sweep:
  method: bayes
  parameters:
    by: {low: 0.1, high: 10.0, log: true}
  metric: miss
  max_trials: 6
  parallel: 1
