"""A formula's products and powers: how far they expand, and which would not mean what they say."""

from collections import Counter
from keyword import iskeyword
from typing import Any

from formulaic.parser.types import ASTNode, Token

from fedshot import limits
from fedshot.errors import InputError
from fedshot.study.variables import read_variable

MOST_PRODUCTS = 20_000  # while a formula expands, before repeats are removed
NEW_COLUMN = "compute the power as a new column of the table"

Products = set[frozenset[str]]  # each term as the names of its variables


def check_products(node: Any, parser: Any) -> tuple[Any, Products]:
    """The tree with its powers written out, and what it expands to before any term is subtracted.

    Each product is sized before it is made, so that a*b*c*… is refused before it fills the memory.
    """
    if not isinstance(node, ASTNode):
        return node, {frozenset() if _is_number(node) else frozenset([str(node)])}
    symbol = node.operator.symbol
    if symbol == ".":
        raise InputError("a formula must name its columns, since workers' tables may differ; replace the dot")
    if symbol in ("**", "^"):
        return _written_out(*node.args, parser=parser)
    if symbol in ("*", ":"):
        _refuse_repeats(node)

    arguments, parts = zip(*(check_products(argument, parser) for argument in node.args), strict=True)
    products = _crossed(*parts) if symbol in ("*", ":") else set()
    if symbol != ":":
        products = products.union(*parts)
    _require_few(len(products))
    return ASTNode(node.operator, arguments), products


def _written_out(base: Any, exponent: Any, *, parser: Any) -> tuple[Any, Products]:
    """(a + b)**2 as (a + b)*(a + b), whose terms come in the order that statsmodels gives them."""
    base, own = check_products(base, parser)
    power = str(exponent)
    if len(terms := [term for term in own if term]) == 1 and power != "1":
        advice = _power_advice(min(terms[0]), power) if len(terms[0]) == 1 else NEW_COLUMN
        raise InputError(f"in a formula, a power of one term is that term itself; {advice}")
    if not power.isdecimal() or not int(power):
        raise ValueError("a power must be a whole number, 1 or more")
    [times] = parser.operator_resolver.operator_table["*"]
    tree, products = base, own
    for _ in range(min(int(power), len(own)) - 1):  # higher powers add nothing
        tree, products = ASTNode(times, (tree, base)), products | _crossed(products, own)
    return tree, products


def _crossed(left: Products, right: Products) -> Products:
    _require_few(len(left) * len(right))
    return {one | other for one in left for other in right}


def _require_few(products: int) -> None:
    if products > MOST_PRODUCTS:
        raise InputError(f"the formula has too many terms; the limit is {limits.MAX_COEFFICIENTS}")


def _refuse_repeats(product: Any) -> None:
    """x*x and x*(x + w) would silently lose their square. (a + b)*(a + c) is a usual way to write pairs."""
    counts = Counter(_names(product, within=("*", ":", "+")))
    for name in _names(product, within=("*", ":")):
        if counts[name] > 1:
            raise times_itself(name, counts[name])


def _names(node: Any, within: tuple[str, ...]) -> list[str]:
    """Those that are reached through these operators alone."""
    if not isinstance(node, ASTNode):
        return [] if _is_number(node) else [str(node)]
    arguments = node.args if node.operator.symbol in within else ()
    return [name for argument in arguments for name in _names(argument, within)]


def _is_number(token: Any) -> bool:
    return bool(token.kind is Token.Kind.VALUE)


def times_itself(name: str, count: int) -> InputError:
    advice = _power_advice(name, str(count))
    return InputError(f"in a formula, {name} times itself is only {name}; write it once, or {advice}")


def _power_advice(name: str, power: str) -> str:
    is_call = "(" in name and name.endswith(")")
    is_plain = all(part.isidentifier() and not iskeyword(part) for part in name.split("."))
    base = name if is_call or is_plain else f"`{name}`"
    written = f"sqrt({base})" if power == "0.5" else f"I({base}**{power})"
    try:
        read_variable(written, written)
    except (SyntaxError, ValueError, TypeError):
        return NEW_COLUMN
    return f"write a power of a column as {written}"
