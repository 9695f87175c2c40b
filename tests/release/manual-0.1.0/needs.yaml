jobs:
  - {name: prepare, command: python prepare.py --out "$RUNYARD_OUTPUT"}
  - {name: train, command: python train.py --data "$RUNYARD_NEED_PREPARE", needs: prepare}
