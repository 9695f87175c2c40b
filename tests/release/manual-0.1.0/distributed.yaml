command: python train.py          # an unchanged torch.distributed script
resources: {nodes: 2, gpus: 4, processes: 4}
