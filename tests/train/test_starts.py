import pytest

from runyard.base.errors import UserError
from runyard.store.pins import Pins
from runyard.train.config import RecipeConfig
from runyard.train.starts import find_starts


def test_a_folder_whose_weights_were_replaced_is_refused_but_not_one_with_a_new_card(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    (weights := tmp_path / "model.safetensors").write_text("old")
    settings = {"train": {"init_from": str(tmp_path)}}
    held = Pins(weights=find_starts(RecipeConfig, settings, Pins()).pins.weights, run=2)
    (tmp_path / "README.md").write_text("A card.")
    assert find_starts(RecipeConfig, settings, held).pins.weights == held.weights
    weights.write_text("new")
    with pytest.raises(UserError, match="no longer holds the weights that run 2 started from"):
        find_starts(RecipeConfig, settings, held)
