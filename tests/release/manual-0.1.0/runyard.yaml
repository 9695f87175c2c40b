targets:
  big:
    backend: slurm
    partition: gpu
    account: my-lab
    gpu_type: a100
    time: 24h
    setup: [module load cuda]
    sbatch: [--exclusive]
    mounts: {/data/vqa: /scratch/sets/vqa}
  box: {backend: local, container: apptainer, container_options: [--userns]}
  lab:
    backend: ray
    address: http://head:8265
    gpu_type: A100
    setup: [module load cuda]
