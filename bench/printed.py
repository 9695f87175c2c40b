"""How fast printed text is read, and how much memory that takes: `python -m bench.printed [LINES]`."""

import resource
import sys
import time

from runyard.printed.lines import Lines
from runyard.printed.reader import Reader

LAYOUTS = {
    "name=value": "step={0} loss={1:.4f} lr=0.001\n",
    "bars and splits": "2025-01-02 10:11:12,130 INFO epoch 1 | step {0} | train loss {1:.4f} | acc 0.5\n",
    "dict": "{{'loss': {1}, 'grad_norm': 1.5, 'step': {0}}}\n",
    "progress bar": "\r 10%|#   | {0}/9999999 [00:01<00:09, 9.1it/s, loss={1:.4f}]",
    "other text": "copied part-{0}.tar to the cache\n",
}
_LINES_A_CHUNK = 1000


def main(count: int) -> None:
    for name, layout in LAYOUTS.items():
        lines, reader, seconds = Lines(), Reader(), 0.0
        for start in range(1, count, _LINES_A_CHUNK):
            steps = range(start, start + _LINES_A_CHUNK)
            chunk = "".join(layout.format(step, 1000 / step) for step in steps).encode()
            began = time.process_time()
            reader.read(lines.feed(chunk))
            seconds += time.process_time() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        print(f"{name:16} {seconds / count * 1e6:5.1f} µs a line, peak memory {peak} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
