"""The text of a formula, to variables and their products. Formulaic parses it; nothing is evaluated."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from fedshot import limits
from fedshot.errors import InputError
from fedshot.study.products import check_products, times_itself
from fedshot.study.variables import Variable, read_variable
from fedshot.table.transforms import FUNCTIONS, POWERS

ALLOWED = (
    f"a term is a column, C(column), I(column**2) up to the power {max(POWERS)}, one of "
    f"{', '.join(FUNCTIONS)} applied to a column, or a product such as a:b"
)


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
        return parser.get_terms_from_ast(check_products(tree, parser)[0], context={})
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot read the formula {text!r}: {cause}") from None


def _single(side: Any, text: str, role: str) -> Variable:
    terms = _terms(side, text)
    if len(terms) != 1 or len(terms[0]) != 1 or terms[0][0].category:
        raise InputError(f"the {role} must be one numeric column, or a transform of one, in {text!r}")
    return terms[0][0]


def _terms(side: Any, text: str) -> list[tuple[Variable, ...]]:
    terms = [
        tuple(_variable(factor, text) for factor in term.factors if not _is_one(factor)) for term in side
    ]
    for term in terms:
        for variable in term:
            if term.count(variable) > 1:  # under two spellings, such as x and Q('x')
                raise times_itself(variable.name, term.count(variable))
    return terms


def _is_one(factor: Any) -> bool:
    return bool(factor.eval_method.value == "literal" and factor.expr == "1")


def _variable(factor: Any, formula: str) -> Variable:
    name = factor.expr
    if factor.eval_method.value == "lookup":
        return Variable(name, name)
    if '"' in formula and "'" not in formula:  # statsmodels keeps the quotation marks as they were typed
        name = name.replace("'", '"')
    try:
        return read_variable(name, factor.expr)
    except (SyntaxError, ValueError, TypeError):
        hint = "give an offset with the study's `offset` key" if name.startswith("offset(") else ALLOWED
        raise InputError(f"cannot use {name} in a formula: {hint}") from None
