"""The `image_tokenizer` recipe's starting weights."""

import pytest
from recipes.dalle.tiny_dalle import untrained_tokenizer

from runyard.base.errors import UserError
from runyard.recipes.image_tokenizer.config import ImageTokenizerConfig
from runyard.recipes.image_tokenizer.recipe import ImageTokenizerRecipe
from runyard.train.weights.source import Source


def test_settings_that_contradict_the_starting_weights_are_refused(tmp_path):
    source = Source.named(untrained_tokenizer(tmp_path))
    shape = {"patch": 8, "codes": 32, "width": 8, "layers": 1}
    ImageTokenizerRecipe(ImageTokenizerConfig(model=shape), source).check_source(source)
    with pytest.raises(UserError, match=r"have model\.codes=64, but .* has model\.codes=32"):
        ImageTokenizerRecipe(ImageTokenizerConfig(model=shape | {"codes": 64}), source)
