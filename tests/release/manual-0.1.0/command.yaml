name: lr{lr}-seed{seed}
command: python train.py --lr {lr} --seed {seed}
config: {lr: 3e-4, seed: 1}
resources: {cpus: 2, time: 4h}
resume: [--resume, last.pt]
retries: 2
