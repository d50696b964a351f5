"""[analyst] A study's formula to its terms, with the coefficients named and ordered as statsmodels has them.

formulaic decides how categories are coded. It is given only placeholders, so no text of the formula is
evaluated.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product

import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser import types
from formulaic.transforms.contrasts import TreatmentContrasts

from fedshot import limits
from fedshot.errors import InputError, unknown
from fedshot.study.keys import Column, Study
from fedshot.study.syntax import parse_formula
from fedshot.study.terms import ExpandedFormula, Factor, Term
from fedshot.study.variables import Variable
from fedshot.table import notes
from fedshot.table.cells import level_places

Product = tuple[Variable, ...]
# The categories that take part in some columns: True where the reference level is left out.
Coding = dict[Variable, bool]


def expand_formula(study: Study) -> ExpandedFormula:
    formula = parse_formula(study.formula, study.offset)
    categories = {variable for variable in formula.predictors if _is_category(study, variable)}

    # statsmodels puts products with the same numeric variables together. Only those can overlap.
    by_numbers: dict[frozenset[Variable], list[Product]] = {frozenset(): []}
    for variables in formula.terms:
        by_numbers.setdefault(frozenset(variables) - categories, []).append(variables)

    terms: list[Term] = []
    for products in by_numbers.values():
        products.sort(key=len)
        codings = _codings(tuple(tuple(v for v in variables if v in categories) for variables in products))
        for variables, own_codings in zip(products, codings, strict=True):
            for coding in own_codings:
                choices = [
                    _levels_coded(study, v, coding[v]) if v in categories else [(v.name, _factor(study, v))]
                    for v in variables
                    if v in coding or v not in categories
                ]
                if len(terms) + math.prod(map(len, choices)) > limits.MAX_COEFFICIENTS:
                    raise _too_many(variables, _level_notes(study, categories.intersection(variables)))
                terms += _expand(choices)
    for name, count in Counter(term.name for term in terms).items():
        if count > 1:
            raise InputError(f"{count} coefficients would be called {name!r}; rename the column")
    roles = {role: _factor(study, variable) for role, variable in formula.roles.items()}
    return ExpandedFormula(terms=tuple(terms), **roles)


@lru_cache(maxsize=256)
def _codings(products: tuple[Product, ...]) -> list[list[Coding]]:
    """For each product of categories, the codings that add what the earlier ones do not span."""
    if not any(products):
        return [[{}]] * len(products)
    for categories in products:
        if 2 ** len(categories) > limits.MAX_COEFFICIENTS:
            raise _too_many(categories)

    variables = {f"c{place}": v for place, v in enumerate(dict.fromkeys(v for own in products for v in own))}
    factors = {variable: types.Factor(name, eval_method="lookup") for name, variable in variables.items()}
    one = [types.Factor("1", eval_method="literal")]
    terms = [types.Term([factors[variable] for variable in categories] or one) for categories in products]
    # The coding does not depend on the levels, so two stand for any number.
    table = pd.DataFrame(dict.fromkeys(variables, pd.Categorical(["a", "b"])))
    matrix = SimpleFormula(terms, _ordering="none").get_model_matrix(table, output="numpy")
    return [
        [{variables[own.factor.expr]: own.reduced for own in scoped.factors} for scoped in term.scoped_terms]
        for term in matrix.model_spec.structure
    ]


def _levels_coded(study: Study, variable: Variable, reduced: bool) -> list[tuple[str, Factor]]:
    """The named indicators that a category brings to a product."""
    levels = _levels(study, variable)
    if variable.levels is not None:
        ordered = [_find_level(variable, levels, level) for level in variable.levels]
        if sorted(ordered) != sorted(levels):
            raise InputError(
                f"{variable.name} must list each of the study's levels once: {', '.join(levels)}"
            )
        levels = ordered
    if len(levels) == 1 and reduced:
        raise InputError(f"{variable.name} has only the level {levels[0]!r}; list others, or remove the term")
    reference = levels[0] if variable.reference is None else _find_level(variable, levels, variable.reference)
    contrasts = TreatmentContrasts(base=reference)
    name = contrasts.get_factor_format(levels, reduced_rank=reduced)
    return [
        (name.format(name=variable.name, field=level), Factor(variable.key, variable.column, level=level))
        for level in contrasts.get_coding_column_names(levels, reduced_rank=reduced)
    ]


def _too_many(variables: Sequence[Variable], causes: Iterable[str] = ()) -> InputError:
    names = ":".join(variable.name for variable in variables)
    problem = f"{names} takes the model past the limit of {limits.MAX_COEFFICIENTS} coefficients"
    return InputError("; ".join([problem, *causes]))


def _level_notes(study: Study, categories: Iterable[Variable]) -> Iterator[str]:
    for variable in categories:
        yield from notes.dates(variable.column, _levels(study, variable))
        if not variable.category:
            yield from notes.numbers_as_text(variable.column, _levels(study, variable))


def _column(study: Study, variable: Variable) -> Column:
    if variable.key not in study.columns:
        if not study.columns:
            raise InputError(f"the study does not describe {variable.key!r}; add it under [columns]")
        raise InputError(f"the formula has an {unknown('column', variable.key, study.columns)}")
    return study.columns[variable.key]


def _is_category(study: Study, variable: Variable) -> bool:
    column = _column(study, variable)
    return variable.category or (column.levels is not None and column.range is None)


def _expand(choices: list[list[tuple[str, Factor]]]) -> Iterator[Term]:
    for backwards in product(*reversed(choices)):  # the first variable's levels change fastest
        names = [name for name, _ in reversed(backwards)]
        yield Term(":".join(names) or "Intercept", tuple(factor for _, factor in reversed(backwards)))


def _factor(study: Study, variable: Variable) -> Factor:
    if variable.equals is not None:
        level = _find_level(variable, _levels(study, variable), variable.equals)
        return Factor(variable.key, variable.column, level=level)
    if _column(study, variable).range is None:
        raise InputError(
            f"{variable.name} must be numeric, and the study gives no range for {variable.key!r}"
        )
    return Factor(variable.key, variable.column, variable.transform)


def _levels(study: Study, variable: Variable) -> list[str]:
    levels = _column(study, variable).levels
    if not levels:
        raise InputError(f"{variable.name} is a category, and the study gives no levels for {variable.key!r}")
    return list(levels)


def _find_level(variable: Variable, levels: list[str], wanted: str) -> str:
    [place] = level_places(levels, [wanted])
    if place < 0:
        raise InputError(f"{variable.name}: {unknown('level', wanted, levels)}")
    return levels[place]
