import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runyard.recipes.llm.tree import cut_into_passes, pack

runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 70])), min_size=1, max_size=4)
sequences = st.lists(runs.map(lambda parts: np.repeat(*zip(*parts, strict=True))), min_size=1, max_size=6)


@given(sequences)
def test_each_beginning_is_one_node_that_sees_exactly_its_own_context(sequences):
    tree = pack(sequences)
    assert len(tree.tokens) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    keys = [band.keys for band in tree.bands for _ in range(band.size)]
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == ids.tolist()
        assert tree.positions[path].tolist() == list(range(len(ids)))
        for position, node in enumerate(path):
            seen = keys[node][(keys[node] <= node) & (node < tree.ends[keys[node]])]
            assert seen.tolist() == path[: position + 1].tolist()


def test_a_pass_counts_shared_tokens_once_and_takes_a_long_sample_alone():
    alike = [[np.array([1, 2, 3, last])] for last in range(4)]
    assert cut_into_passes(alike, 9, 6) == [3, 1]
    assert cut_into_passes(alike, 2, 99) == [2, 2]
    assert cut_into_passes([alike[0], [np.arange(50)], alike[1]], 9, 6) == [1, 1, 1]
    assert cut_into_passes([], 9, 6) == []
