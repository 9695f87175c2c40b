"""Evaluates the Python expressions in a search's `values`, without running code and within a budget.

Amulet hands them to `eval`, with NumPy as `np`. Here the syntax tree is walked, and only arithmetic, lists,
comprehensions and the functions in `functions.py` are known.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from runyard.base.errors import did_you_mean
from runyard.spec.dialects.amulet import functions
from runyard.spec.dialects.amulet.functions import MAX_LENGTH, Array, Refused, elementwise, power

MAX_EXPRESSION_LENGTH = 20_000
_BUDGET = 1_000_000  # steps, list items and characters, for all the expressions of one file
_MAX_BITS = 256

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}

Names = dict[str, Any]


class Evaluator:
    def __init__(self) -> None:
        self._left = _BUDGET

    def evaluate(self, text: str) -> Any:
        """A number, text, list or `functions.Distribution`. Raises ValueError with the reason."""
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise Refused(f"it is longer than {MAX_EXPRESSION_LENGTH:,} characters")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text.strip(), mode="eval")
            return functions.as_lists(self._value(tree.body, {}))
        except SyntaxError as error:
            raise Refused(f"it is not a Python expression ({error.msg})") from None
        except (RecursionError, MemoryError):
            raise Refused("it is nested too deeply") from None
        except OverflowError:
            raise Refused("a number is too large") from None
        except (ArithmeticError, TypeError, LookupError) as error:
            raise Refused(str(error)) from None

    def _value(self, node: ast.expr, names: Names) -> Any:
        value = self._compute(node, names)
        self._charge(value)
        return value

    def _charge(self, value: Any) -> None:
        """A list is paid for in full each time that it appears, so no nesting can outgrow the budget."""
        self._left -= 1 + (len(value) // 8 if isinstance(value, str) else 0)
        if self._left < 0:
            raise Refused("it takes too many steps")
        if isinstance(value, list | tuple):
            for item in value:
                self._charge(item)
        elif isinstance(value, int) and value.bit_length() > _MAX_BITS:
            raise OverflowError
        elif isinstance(value, complex) or (isinstance(value, float) and value - value != 0):
            raise Refused(f"it gives {value}, which is not a finite real number")

    def _compute(self, node: ast.expr, names: Names) -> Any:
        match node:
            case ast.Constant(value=int() | float() | str() | None as value):
                return value
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.Name() | ast.Attribute() if (name := _dotted(node)) in functions.CONSTANTS:
                return functions.CONSTANTS[name]
            case ast.Name(id=name):
                raise Refused(f"the name {name} is unknown; put text in quotes and a list in brackets")
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return (list if isinstance(node, ast.List) else tuple)(self._items(items, names))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not self._value(operand, names)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op, operand=operand):
                sign = operator.neg if isinstance(op, ast.USub) else operator.pos
                return elementwise(sign, self._value(operand, names))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return _arithmetic(op, self._value(left, names), self._value(right, names))
            case ast.BoolOp(op=op, values=operands):
                for operand in operands:
                    if bool(result := self._value(operand, names)) == isinstance(op, ast.Or):
                        break
                return result
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(
                type(op) in _COMPARISONS for op in ops
            ):
                values = [self._value(operand, names) for operand in (left, *rest)]
                return all(_COMPARISONS[type(op)](values[at], values[at + 1]) for at, op in enumerate(ops))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return self._value(body if self._value(test, names) else otherwise, names)
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops):
                return [self._value(item, inner) for inner in self._rounds(loops, names)]
            case ast.Subscript(value=holder, slice=ast.Slice(lower=lower, upper=upper, step=step)):
                items = self._value(holder, names)
                part = items[slice(*(end and self._value(end, names) for end in (lower, upper, step)))]
                return Array(part) if isinstance(items, Array) else part
            case ast.Subscript(value=holder, slice=index):
                return self._value(holder, names)[self._value(index, names)]
            case ast.JoinedStr(values=parts):
                return "".join(self._value(part, names) for part in parts)
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=spec):
                if re.search(r"\d{3}", written := self._value(spec, names) if spec else ""):
                    raise Refused("a format's width is too large")
                return format(self._value(inner, names), written)
            case ast.Call():
                return self._call(node, names)
        raise Refused(f"`{ast.unparse(node)[:60]}` is not among the expressions that runyard evaluates")

    def _items(self, nodes: list[ast.expr], names: Names) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from self._value(node.value, names)
            else:
                yield self._value(node, names)

    def _rounds(self, loops: list[ast.comprehension], names: Names) -> Iterator[Names]:
        if not loops:
            yield names
            return
        for item in self._value(loops[0].iter, names):
            inner = names | _bound(loops[0].target, item)
            if all(self._value(test, inner) for test in loops[0].ifs):
                yield from self._rounds(loops[1:], inner)

    def _call(self, node: ast.Call, names: Names) -> Any:
        name, owner = _dotted(node.func), []
        function = functions.FUNCTIONS.get(name)
        if function is None and isinstance(node.func, ast.Attribute) and node.func.attr in functions.METHODS:
            function, owner = functions.METHODS[node.func.attr], [self._value(node.func.value, names)]
        if function is None:
            known = did_you_mean(name, functions.FUNCTIONS)
            raise Refused(f"runyard does not call {ast.unparse(node.func)[:60]}. {known.removesuffix('.')}")
        keywords = {keyword.arg or "**": self._value(keyword.value, names) for keyword in node.keywords}
        return function(*owner, *self._items(node.args, names), **keywords)


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return f"{'np' if module == 'numpy' else module}.{name}"
    return ""


def _bound(target: ast.expr, value: Any) -> Names:
    if isinstance(target, ast.Name):
        return {target.id: value}
    if not isinstance(target, ast.Tuple):
        raise Refused("a loop's variable must be a name")
    return {
        name: item for part in zip(target.elts, value, strict=True) for name, item in _bound(*part).items()
    }


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    operation, operands = _ARITHMETIC[type(op)], (left, right)
    sequences = [operand for operand in operands if isinstance(operand, list | tuple | str)]
    if not sequences or any(isinstance(operand, Array) for operand in operands):
        return elementwise(operation, left, right)
    if isinstance(op, ast.Mod):
        raise Refused("% does not format text here; use an f-string")
    repeats = max((operand for operand in operands if isinstance(operand, int)), default=1)
    if len(sequences[0]) * repeats > MAX_LENGTH:
        raise Refused(f"it makes more than {MAX_LENGTH:,} values")
    return operation(left, right)
