"""The settings of the `llm` recipe. Loads without torch or numpy."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from runyard.data.chat.settings import ChatSettings, Objective
from runyard.spec.settings import PathOrName, Settings
from runyard.train.config import DataConfig, Fraction, ModelConfig, RecipeConfig

RANK = 16
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 768, 8192
# Their MLP keeps half as much, and only its own layer looks at an adapted matrix or its type.
LEAN_UNDER_LORA = ("llama", "mistral", "qwen2", "qwen3")


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    return pattern


_Pattern = Annotated[str, AfterValidator(_regular_expression)]


class ChatData(ChatSettings, DataConfig):
    valid_fraction: Fraction = 0.1
    """Without `valid`, the share of `train` that is held back, by its prompts; 0 for no validation."""


class Lora(Settings):
    rank: PositiveInt | None = None
    """`null` follows the adapter in `train.init_from`, as `alpha` and `targets` do, and otherwise is 16."""
    alpha: PositiveFloat | None = None
    """The adapters' output is multiplied by `alpha / rank`. `null` is twice the rank."""
    targets: Annotated[list[str], Field(min_length=1)] | _Pattern | None = None
    """The layers to adapt, such as `[q_proj, v_proj]`, or a regular expression. `null` is `all-linear`."""
    dropout: Fraction = 0.0
    """On the adapters' inputs."""


class LLMModel(ModelConfig):
    context: Annotated[int, Field(ge=2)] = 2048
    """The most tokens of a conversation that are used. The model's own limit lowers it."""
    lora: Lora | None = None
    """`null` trains all weights."""
    base: PathOrName | None = None
    """Where an adapter's base model is, if not where the adapter says. It must have the same weights."""
    packing: bool = True
    """Whether conversations are packed without padding, where that is right for the architecture."""
    pass_tokens: PositiveInt | None = None
    """A pass takes no more conversations than fit in this many tokens. `null` is 768, or 8192 on a GPU."""
    trust_remote_code: bool = False
    """Whether Python code that comes with the model may run."""


class DPO(Settings):
    beta: PositiveFloat = 0.1
    """The factor on the margin. A higher one keeps the model closer to the reference."""


class Evaluation(Settings):
    exact_match: bool | None = None
    """Whether evaluations generate and compare each last answer. `null` does so only in `runyard eval`."""
    answer_pattern: _Pattern | None = None
    """Compare only this regular expression's last match, or its first group, such as `#### (.*)`."""
    length: PositiveInt = 512
    """The most tokens to generate in search of `answer_pattern`."""


class LLMSettings(RecipeConfig):
    objective: Objective = "sft"
    """`sft` trains on answers, `text` on every token, and `dpo` on preferences."""
    data: ChatData = Field(default_factory=ChatData)
    model: LLMModel = Field(default_factory=LLMModel)
    dpo: DPO = Field(default_factory=DPO)
    eval: Evaluation = Field(default_factory=Evaluation)

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        if self.objective != "dpo" and self.dpo != DPO():
            raise ValueError("dpo.beta has no effect without objective=dpo")
        if self.objective == "text" and (self.eval.exact_match or self.eval.answer_pattern):
            raise ValueError("objective=text has no answers for eval.exact_match to compare")
        return self
