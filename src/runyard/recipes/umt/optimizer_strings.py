"""The original's way to name an optimizer: `adam,lr=0.0001,beta1=0.9`. Loads without torch or numpy."""

import math
from typing import NamedTuple

from runyard.base.errors import did_you_mean

_ADAM = {"eps": 1e-8, "weight_decay": None}
# None leaves a value to PyTorch.
_OPTIONS: dict[str, dict[str, float | None]] = {
    "adadelta": {"lr": 1.0, "rho": None, "eps": None, "weight_decay": None},
    "adagrad": {"lr": 0.01, "lr_decay": None, "initial_accumulator_value": None, "weight_decay": None},
    "adam": {"lr": 0.001, "beta1": 0.5, "beta2": 0.999, **_ADAM},
    "adam_inverse_sqrt": {
        "lr": 0.001,
        "beta1": 0.9,
        "beta2": 0.98,
        "warmup_updates": 4000,
        "warmup_init_lr": 1e-7,
        **_ADAM,
    },
    "adamax": {"lr": 0.002, "eps": None, "weight_decay": None},
    "asgd": {"lr": 0.01, "lambd": None, "alpha": None, "t0": None, "weight_decay": None},
    "rmsprop": {"lr": 0.01, "alpha": None, "eps": None, "momentum": None, "weight_decay": None},
    "rprop": {"lr": 0.01},
    "sgd": {"lr": None, "momentum": None, "dampening": None, "weight_decay": None},
}
_BELOW_ONE = ("beta1", "beta2", "rho")


class OptimizerString(NamedTuple):
    name: str
    given: dict[str, float]

    @property
    def options(self) -> dict[str, float]:
        """With the original's defaults."""
        return {key: value for key, value in _OPTIONS[self.name].items() if value is not None} | self.given

    def without_rate(self) -> str:
        return ",".join(
            [self.name, *(f"{key}={value!r}" for key, value in self.given.items() if key != "lr")]
        )


def parse_optimizer(text: str) -> OptimizerString:
    """Raises ValueError with the reason."""
    name, *assignments = (part.strip() for part in text.split(","))
    if name not in _OPTIONS:
        raise ValueError(f"there is no optimizer '{name}'. {did_you_mean(name, _OPTIONS)}".rstrip("."))
    given = {}
    for key, _, value in (assignment.partition("=") for assignment in assignments):
        if key not in _OPTIONS[name]:
            raise ValueError(f"{name} has no option '{key}'; it has {', '.join(_OPTIONS[name])}")
        if key in given:
            raise ValueError(f"{key} is given twice")
        try:
            given[key] = float(value)
        except ValueError:
            raise ValueError(f"{key} needs a number, as in {key}=0.1") from None
        if not 0 <= given[key] < (1 if key in _BELOW_ONE else math.inf):
            raise ValueError(f"{key}={value} is out of range")
    return OptimizerString(name, given)


def inverse_sqrt_rate(updates: int, peak: float, warmup_updates: float, initial: float) -> float:
    """The rate of `adam_inverse_sqrt` after this many updates."""
    if updates < warmup_updates:
        return initial + updates * (peak - initial) / warmup_updates
    return peak * math.sqrt(max(1, warmup_updates) / max(1, updates))
