import pytest

from runyard.train.config import TrainConfig
from runyard.train.patience import patience_is_spent


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("rule", "patience", "scores", "last"),
    [
        ("no_better", 2, [5, 5, 4, 4], 3),
        ("no_better", 2, [5, 4, 6, 4, 6, 7], 5),
        ("no_better", None, [5, 4, 3], None),
        ("worse", 2, [5, 5, 4, 4, 4], 5),
        ("worse", 0, [0, 0, 0], None),
        ("worse", 0, [1, 2, 1], 3),
    ],
)
def test_the_evaluation_that_ends_a_run(rule, patience, scores, last, sign):
    train, signed = TrainConfig(patience=patience, patience_rule=rule), [sign * score for score in scores]
    counts = range(len(scores) + 1)
    spent = (count for count in counts if patience_is_spent(train, signed[:count], higher_is_better=sign > 0))
    assert next(spent, None) == last


def test_a_patience_that_is_spent_from_the_start_is_refused():
    with pytest.raises(ValueError, match="1 or more"):
        TrainConfig(patience=0)
