"""The text of a formula, to variables and their products. Formulaic parses it; nothing is evaluated."""

import ast
import math
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from fedshot import limits
from fedshot.errors import InputError
from fedshot.table.transforms import FUNCTIONS, POWERS, variable_key

MOST_PRODUCTS = 20_000  # while a formula expands, before repeats are removed
ALLOWED = (
    f"a term is a column, C(column), I(column**2) up to the power {max(POWERS)}, one of "
    f"{', '.join(FUNCTIONS)} applied to a column, or a product such as a:b"
)


@dataclass(frozen=True)
class Variable:
    name: str = field(compare=False)  # as it appears in the names of coefficients
    column: str
    transform: str = "identity"
    category: bool = False  # written as C(column)
    reference: str | None = None
    levels: tuple[str, ...] | None = None
    equals: str | None = None  # written as I(column == "level")

    @property
    def key(self) -> str:
        """In the study's columns."""
        return variable_key(self.column, self.transform)


@dataclass(frozen=True)
class ParsedFormula:
    response: Variable
    terms: tuple[tuple[Variable, ...], ...]  # the intercept has no variables
    offset: Variable | None

    @property
    def roles(self) -> dict[str, Variable]:
        """The variables outside the design matrix, by the names in `Model.roles`."""
        return {"response": self.response} | ({"offset": self.offset} if self.offset else {})

    @property
    def predictors(self) -> list[Variable]:
        return list(dict.fromkeys(variable for term in self.terms for variable in term))


@lru_cache(maxsize=16)
def parse_formula(text: str, offset: str | None = None) -> ParsedFormula:
    sides = _parse(text)
    if not hasattr(sides, "lhs"):
        raise InputError(f"the formula {text!r} has no response; write it as 'y ~ x'")
    response = _single(sides.lhs, text, "response")
    terms = tuple(dict.fromkeys(_terms(sides.rhs, text)))
    if not terms:
        raise InputError(f"the formula {text!r} has no terms")
    if any(variable.equals is not None for term in terms for variable in term):
        raise InputError("only the response may be a comparison; write C(column) for a category")
    if any(response == variable for term in terms for variable in term):
        raise InputError(f"{response.name} is on both sides of the formula")
    shift = None if offset is None else _single(_parse(f"{offset} ~ 1").lhs, offset, "offset")
    if shift and shift.equals is not None:
        raise InputError("only the response may be a comparison")
    return ParsedFormula(response, terms, shift)


def _parse(text: str) -> Any:
    if len(text) > limits.MAX_FORMULA_LENGTH:
        raise InputError(f"the formula has {len(text)} characters; the limit is {limits.MAX_FORMULA_LENGTH}")
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
    try:
        tree = parser.get_ast(text)
        if _most_products(tree) > MOST_PRODUCTS:
            raise InputError(f"the formula has too many terms; the limit is {limits.MAX_COEFFICIENTS}")
        return parser.get_terms_from_ast(_without_powers(tree, parser), context={})
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot read the formula {text!r}: {cause}") from None


def _most_products(node: Any) -> float:
    """A bound on what a formula expands to, so that a*b*c*… is refused before it fills the memory."""
    if not isinstance(node, ASTNode):
        return 1
    symbol, sizes = node.operator.symbol, [_most_products(argument) for argument in node.args]
    if symbol == ".":
        raise InputError("a formula must name its columns, since workers' tables may differ; replace the dot")
    if symbol in ("**", "^"):
        power = str(node.args[1])
        if not power.isdecimal() or not int(power):
            raise ValueError("a power must be a whole number, 1 or more")
        if not isinstance(node.args[0], ASTNode):  # which formulas take for the column itself
            raise ValueError(f"write a power of a column as I({node.args[0]}**{power})")
        size = max(sizes[0], 2) ** min(int(power), 20)
    elif symbol == "*":
        size = math.prod(size + 1 for size in sizes) - 1
    else:
        size = math.prod(sizes) if symbol == ":" else sum(sizes)
    return min(size, MOST_PRODUCTS + 1)


def _without_powers(node: Any, parser: Any) -> Any:
    """(a + b)**2 as (a + b)*(a + b), whose terms come in the order that statsmodels gives them."""
    if not isinstance(node, ASTNode):
        return node
    arguments = [_without_powers(argument, parser) for argument in node.args]
    if node.operator.symbol not in ("**", "^"):
        return ASTNode(node.operator, arguments)
    [times] = parser.operator_resolver.operator_table["*"]
    return reduce(lambda *pair: ASTNode(times, pair), arguments[:1] * int(str(arguments[1])))


def _single(side: Any, text: str, role: str) -> Variable:
    terms = _terms(side, text)
    if len(terms) != 1 or len(terms[0]) != 1 or terms[0][0].category:
        raise InputError(f"the {role} must be one numeric column, or a transform of one, in {text!r}")
    return terms[0][0]


def _terms(side: Any, text: str) -> list[tuple[Variable, ...]]:
    return [tuple(dict.fromkeys(_variable(f, text) for f in term.factors if not _is_one(f))) for term in side]


def _is_one(factor: Any) -> bool:
    return bool(factor.eval_method.value == "literal" and factor.expr == "1")


def _variable(factor: Any, formula: str) -> Variable:
    name = factor.expr
    if factor.eval_method.value == "lookup":
        return Variable(name, name)
    if '"' in formula and "'" not in formula:  # statsmodels keeps the quotation marks as they were typed
        name = name.replace("'", '"')
    try:
        source = re.sub(r"`([^`]*)`", lambda quoted: f"Q({quoted[1]!r})", factor.expr)
        return _expression(name, ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, TypeError):
        hint = "give an offset with the study's `offset` key" if name.startswith("offset(") else ALLOWED
        raise InputError(f"cannot use {name} in a formula: {hint}") from None


def _expression(name: str, node: ast.expr) -> Variable:
    """Raises ValueError for anything outside the closed list."""
    match node:
        case ast.BinOp(column, ast.Pow(), ast.Constant(int(power))) if power in POWERS:
            return Variable(name, _column(column), POWERS[power])
        case ast.Compare(column, [ast.Eq()], [level]):
            return Variable(name, _column(column), equals=str(ast.literal_eval(level)))
        case ast.Call(function, [argument, *rest], keywords):
            called = re.sub(r"^(np|numpy)\.", "", ast.unparse(function))
            match called, argument, rest, keywords:
                case "C", _, _, _:
                    return _category(Variable(name, _column(argument), category=True), rest, keywords)
                case "I", _, [], []:
                    return _expression(name, argument)
                case "power", _, [exponent], []:
                    return _expression(name, ast.BinOp(argument, ast.Pow(), exponent))
                case "square", _, [], []:
                    return Variable(name, _column(argument), POWERS[2])
                case "log", ast.BinOp(column, ast.Add(), ast.Constant(1)), [], []:
                    return Variable(name, _column(column), "log1p")
                case _, _, [], [] if called in FUNCTIONS:
                    return Variable(name, _column(argument), called)
    return Variable(name, _column(node))


def _category(variable: Variable, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Variable:
    for keyword, value in [*((None, value) for value in arguments), *((k.arg, k.value) for k in keywords)]:
        match keyword, value:
            case "levels", ast.List(levels) | ast.Tuple(levels):
                variable = replace(variable, levels=tuple(str(ast.literal_eval(level)) for level in levels))
            case _, ast.Call(coding, given, named) if ast.unparse(coding) in ("Treatment", "contr.treatment"):
                for reference in [*given, *(k.value for k in named)]:
                    variable = replace(variable, reference=str(ast.literal_eval(reference)))
            case _, ast.Name("Treatment"):
                pass
            case _:
                raise ValueError(keyword)
    return variable


def _column(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
        case ast.Attribute(start, end):  # R's names, such as Sepal.Length
            return f"{_column(start)}.{end}"
    raise ValueError(node)
