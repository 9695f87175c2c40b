"""Peak memory of a whole run whose text is far larger than what it may hold."""

import tempfile
from pathlib import Path

from bench.pairs import run_runyard, show


def report(text: Path, megabytes: int) -> None:
    print(f"Tokenizing {megabytes:,} MB of text, then one small step; whole command", flush=True)
    content = text.read_bytes()
    one_step = ["train.steps=1", "train.batch_size=1", "data.valid_fraction=0"]
    with tempfile.NamedTemporaryFile(suffix=".txt") as corpus:
        while corpus.tell() < megabytes * 10**6:
            corpus.write(content)
        corpus.flush()
        for tokenizer in ("chars", "gpt2"):
            result = run_runyard(
                "gpt2-tiny", f"data.train={corpus.name}", f"data.tokenizer={tokenizer}", *one_step
            )
            show(f"{tokenizer}, peak GB", [result.peak_bytes / 1e9], note="under 1")
            show(f"{tokenizer}, MB/s", [corpus.tell() / 1e6 / result.seconds], 1)
