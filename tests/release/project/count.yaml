command: python count.py --by {by}
config: {by: 2}
resources: {cpus: 1}
resume: [--resume]
