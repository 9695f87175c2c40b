import pytest

from runyard.base.errors import UserError
from runyard.train.weights.source import Source


def test_every_setting_that_the_weights_do_not_fit_is_named_once():
    source = Source("folder", "run 7", is_checkpoint=True)
    fitting = ("model.width", 8, 8)
    source.check_settings([fitting])
    with pytest.raises(UserError) as refusal:
        source.check_settings(
            [("model.heads", 4, 2), fitting, ("model.heads", 4, 2), ("data.lower", True, False)]
        )
    assert str(refusal.value).startswith(
        "the settings have model.heads=4 data.lower=true, but run 7 has model.heads=2 data.lower=false. Use"
    )
