import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from runyard.data import tokenizers

TEXT = "The café opened.\n\nIt  sold 12 cakes, and then it closed again " * 700


@pytest.mark.parametrize(
    ("normalizer", "splitter"),
    [
        (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
        (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
        (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
        (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    ],
    ids=["mistral", "llama2", "bert", "prefixed"],
)
def test_a_long_text_in_pieces_gives_the_ids_of_the_whole(tmp_path, normalizer, splitter):
    inner = Tokenizer(models.BPE())
    inner.normalizer, inner.pre_tokenizer = normalizer, splitter
    inner.train_from_iterator(
        TEXT[:99].split(), trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    )
    inner.save(str(path := tmp_path / "tokenizer.json"))
    tokenizer = tokenizers.load(path)
    pieces = list(tokenizer.encode_stream(TEXT[start : start + 999] for start in range(0, len(TEXT), 999)))
    assert len(pieces) > 2
    assert np.concatenate(pieces).tolist() == inner.encode(TEXT).ids
    assert tokenizer.separator == inner.token_to_id("</s>")
