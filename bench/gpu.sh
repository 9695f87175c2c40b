#!/bin/sh
# The GPU tests, then the GPU rows of the benchmark. Arguments go to `python -m bench.gpu`.
set -u
cd "$(dirname "$0")/.." || exit
PYTHON=${PYTHON:-python3}
"$PYTHON" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU."); print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || exit
"$PYTHON" -m pytest tests/gpu --slow --numprocesses auto --maxprocesses 16 --dist worksteal
tests=$?
"$PYTHON" -m bench.gpu "$@" && exit $tests
