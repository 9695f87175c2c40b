"""What an expression in `values` may call: parts of Python, NumPy and Azure ML, each bounded in size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runyard.spec.values import Tree

MAX_LENGTH = 100_000


class Refused(ValueError):
    pass


class Array(list[Any]):
    """Stands for a NumPy array of one dimension: arithmetic works on each element."""


@dataclass(frozen=True)
class Distribution:
    native: Tree


def as_lists(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    items = [as_lists(item) for item in value]
    if any(isinstance(item, Distribution) or callable(item) for item in items):
        raise Refused("a list of values cannot hold a function or a distribution")
    return items


def elementwise(operation: Callable[..., Any], *operands: Any) -> Any:
    lengths = {len(operand) for operand in operands if isinstance(operand, list | tuple)}
    if not lengths:
        if not all(isinstance(operand, int | float) for operand in operands):
            raise Refused("arithmetic needs numbers")
        return operation(*operands)
    if len(lengths) > 1:
        raise Refused("the arrays differ in length")
    length = lengths.pop()
    columns = [operand if isinstance(operand, list | tuple) else [operand] * length for operand in operands]
    if any(isinstance(item, list | tuple) for column in columns for item in column):
        raise Refused("arrays have one dimension here")
    return Array(elementwise(operation, *row) for row in zip(*columns, strict=True))


def power(base: float, exponent: float) -> float:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 256:
        raise OverflowError
    return base**exponent


def _counted(length: float) -> range:
    if length > MAX_LENGTH:
        raise Refused(f"it makes more than {MAX_LENGTH:,} values")
    return range(math.ceil(length))


def _range(*bounds: int) -> list[int]:
    _counted(len(numbers := range(*bounds)))
    return list(numbers)


def _array(items: Any, dtype: Any = None) -> Array:
    """Like NumPy's, one fraction makes every element a float."""
    if dtype is None and all(isinstance(item, int | float) for item in items):
        dtype = float if any(isinstance(item, float) for item in items) else None
    return Array(items if dtype is None else map(dtype, items))


def _arange(start: float, stop: float | None = None, step: float = 1, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    indices = _counted((stop - start) / step)
    stride = (start + step) - start  # NumPy's rounding
    is_whole = all(isinstance(number, int) for number in (start, stop, step))
    return _array([start + index * stride for index in indices], dtype or (int if is_whole else float))


def _linspace(start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = None) -> Array:
    step = (stop - start) / max(1, num - bool(endpoint))
    values = [index * step + start for index in _counted(num)]
    if endpoint and num > 1:
        values[-1] = float(stop)
    return _array(values, math.floor if dtype is int else dtype)


def _logspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, base: float = 10.0, dtype: Any = None
) -> Array:
    return _array([float(base) ** exponent for exponent in _linspace(start, stop, num, endpoint)], dtype)


def _geomspace(start: float, stop: float, num: int = 50) -> Array:
    values = _logspace(math.log10(start), math.log10(stop), num)
    return _array([start, *values[1:-1], stop][:num], float)


def _round(value: Any, decimals: int | None = None) -> Any:
    if decimals is not None and abs(decimals) > 300:
        raise OverflowError
    return round(value, decimals)


def _array_round(values: Any, decimals: int = 0) -> Any:
    return elementwise(lambda value: _round(value, decimals), values)


def _choice(*values: Any) -> list[Any]:
    return list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)


def _uniform(low: float, high: float, q: float | None = None, *, log: bool = False) -> Distribution:
    native = {"low": float(low), "high": float(high), "log": log, "round": q}
    return Distribution({key: value for key, value in native.items() if value or key in ("low", "high")})


def _normal(mu: float, sigma: float, q: float | None = None, *, log: bool = False) -> Distribution:
    native = {"mean": float(mu), "deviation": float(sigma), "log": log, "step": q}
    return Distribution(
        {key: value for key, value in native.items() if value or key in ("mean", "deviation")}
    )


def _of_each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: elementwise(function, *operands)


_MATH = ("exp", "log", "log2", "log10", "sqrt")

CONSTANTS: dict[str, Any] = {
    **{f"{module}.{name}": getattr(math, name) for module in ("np", "math") for name in ("pi", "e")},
    **dict.fromkeys(("int", "np.int32", "np.int64"), int),
    **dict.fromkeys(("float", "np.float64"), float),
}
METHODS: dict[str, Callable[..., Any]] = {"tolist": list, "astype": _array, "round": _array_round}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (list, tuple, int, float, str, len, min, max, sorted)},
    "range": _range,
    "round": _round,
    "abs": _of_each(abs),
    "pow": _of_each(power),
    "sum": lambda items: sum(items),  # no start, which would join lists in quadratic time
    "zip": lambda *lists: list(zip(*lists, strict=False)),
    "reversed": lambda items: list(reversed(items)),
    **{f"{module}.{name}": _of_each(getattr(math, name)) for module in ("np", "math") for name in _MATH},
    "np.arange": _arange,
    "np.linspace": _linspace,
    "np.logspace": _logspace,
    "np.geomspace": _geomspace,
    "np.array": _array,
    "np.concatenate": lambda arrays: _array([item for array in arrays for item in array]),
    "np.power": _of_each(power),
    "np.round": _array_round,
    "np.around": _array_round,
    "choice": _choice,
    "randint": lambda upper: Distribution({"low": 0, "high": int(upper) - 1}),
    **dict.fromkeys(("uniform", "quniform"), _uniform),
    **dict.fromkeys(("normal", "qnormal"), _normal),
    **dict.fromkeys(("lognormal", "qlognormal"), lambda *shape: _normal(*shape, log=True)),
    # Azure ML's `loguniform` takes exponents; Amulet's `log_uniform` takes plain bounds.
    "log_uniform": lambda low, high: _uniform(low, high, log=True),
    **dict.fromkeys(
        ("loguniform", "qloguniform"),
        lambda low, high, q=None: _uniform(math.exp(low), math.exp(high), q, log=True),
    ),
}
