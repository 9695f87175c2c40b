"""The settings of the `llm` recipe, with the estimate that `plan` shows. Loads without torch or numpy."""

from runyard.recipes.llm.settings import LLMSettings
from runyard.train.memory import Estimate


class LLMConfig(LLMSettings):
    def estimate(self, precision: str | None = None) -> Estimate | None:
        from runyard.recipes.llm.estimate import estimate

        return estimate(self, precision)
