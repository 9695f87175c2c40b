import json

import pytest
from data.chat.chatting import tokenizer, turns

pytestmark = pytest.mark.slow


def test_preview_marks_trained_tokens_and_counts_dropped_rows_without_making_a_run(runyard, tmp_path):
    from train.pretrained_recipes import save_base

    tokenizer().save_pretrained(base := save_base(tmp_path / "base", vocab_size=len(tokenizer())))
    rows = [turns("Say it", "It is \x1b[2Jblue"), turns("Say it")]
    runyard.write("chat.jsonl", "\n".join(json.dumps({"messages": row}) for row in rows))
    shown = runyard("data", "preview", "llm-sft", f"train.init_from={base}", "data.train=chat.jsonl").stdout
    assert "### User:\nSay it\n\n### Assistant:\n⟦It is " in shown and "blue</s>⟧" in shown
    assert "\x1b" not in shown
    assert "chat.jsonl:1" in shown and "1 row dropped because there is no answer" in shown
    assert not list(runyard.home.glob("[0-9]*"))
