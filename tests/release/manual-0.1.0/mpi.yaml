command: mpirun python train.py
resources: {nodes: 2, gpus: 4, launcher: none}
