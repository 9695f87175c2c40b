from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from runyard.data.order import shuffled_ids


@given(size=st.integers(1, 150), epoch=st.integers(0, 10**6), seed=st.integers(0, 2**63))
def test_an_epoch_holds_each_sample_once(size, epoch, seed):
    assert sorted(shuffled_ids(range(epoch * size, (epoch + 1) * size), size, seed)) == list(range(size))


def test_every_order_is_about_as_likely():
    ids = shuffled_ids(range(3 * 1200), 3, seed=0)
    orders = Counter(tuple(ids[start : start + 3]) for start in range(0, len(ids), 3))
    assert len(orders) == 6
    assert all(150 < times < 250 for times in orders.values())


def test_a_huge_data_set_is_spread_from_the_first_batch():
    assert {index * 10 // 10**12 for index in shuffled_ids(range(100), 10**12, seed=0)} == set(range(10))
