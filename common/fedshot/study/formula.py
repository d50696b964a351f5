"""[analyst] A study's formula to a model, with the coefficients named and ordered as statsmodels has them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, product

from fedshot import limits
from fedshot.errors import InputError, unknown
from fedshot.study import Column, Study
from fedshot.study.syntax import Variable, parse_formula
from fedshot.study.terms import Factor, Model, Term
from fedshot.table.cells import level_places

Product = tuple[Variable, ...]
Coding = dict[Variable, bool]  # the categories of a product: True for all levels, False for all but one


def parse_model(study: Study) -> Model:
    formula = parse_formula(study.formula, study.offset)
    categories = {variable for variable in formula.predictors if _is_category(study, variable)}

    # Products with the same numeric variables could span the same columns, so they are coded together.
    families: dict[frozenset[Variable], list[Product]] = {frozenset(): []}
    for variables in formula.terms:
        families.setdefault(frozenset(variables) - categories, []).append(variables)

    terms: list[Term] = []
    for family in families.values():
        spanned: set[frozenset[Variable]] = set()
        for variables in sorted(family, key=len):
            for coding in _codings([v for v in variables if v in categories], spanned):
                present = [v for v in variables if v in coding or v not in categories]
                choices = [_choices(study, variable, coding.get(variable)) for variable in present]
                if len(terms) + math.prod(map(len, choices)) > limits.MAX_COEFFICIENTS:
                    raise _too_many(variables)
                terms += _expand(choices)
    for name, count in Counter(term.name for term in terms).items():
        if count > 1:
            raise InputError(f"{count} coefficients would be called {name!r}; rename the column")
    offset = _factor(study, formula.offset) if formula.offset else None
    return Model(_factor(study, formula.response), tuple(terms), offset)


def _too_many(variables: Sequence[Variable]) -> InputError:
    names = ":".join(variable.name for variable in variables)
    return InputError(f"{names} takes the model past the limit of {limits.MAX_COEFFICIENTS} coefficients")


def _column(study: Study, variable: Variable) -> Column:
    if variable.key not in study.columns:
        if not study.columns:
            raise InputError(f"the study does not describe {variable.key!r}; add it under [columns]")
        raise InputError(f"the formula has an {unknown('column', variable.key, study.columns)}")
    return study.columns[variable.key]


def _is_category(study: Study, variable: Variable) -> bool:
    column = _column(study, variable)
    return variable.category or (column.levels is not None and column.range is None)


def _codings(categories: list[Variable], spanned: set[frozenset[Variable]]) -> list[Coding]:
    """What a product of categories adds to the earlier ones, with no redundant column.

    a:b spans 1 + a' + b' + a':b', where a' lacks the reference level. The parts that are new are kept, and
    merged where they can be: 1 + a' is a.
    """
    if 2 ** len(categories) > limits.MAX_COEFFICIENTS:
        raise _too_many(categories)
    parts = [part for size in range(len(categories) + 1) for part in combinations(categories, size)]
    codings = [dict.fromkeys(part, False) for part in parts if frozenset(part) not in spanned]
    spanned.update(map(frozenset, parts))
    while True:
        for (first, short), (second, long) in combinations(enumerate(codings), 2):
            if len(long) == len(short) + 1 and short.items() <= long.items():
                codings[second] = {variable: short.get(variable, True) for variable in long}
                del codings[first]
                break
        else:
            return codings


def _choices(study: Study, variable: Variable, full: bool | None) -> list[tuple[str, Factor]]:
    """The named columns that one variable brings to a product."""
    if full is None:
        return [(variable.name, _factor(study, variable))]
    levels = _levels(study, variable)
    if variable.levels is not None:
        ordered = [_find_level(variable, levels, level) for level in variable.levels]
        if sorted(ordered) != sorted(levels):
            raise InputError(
                f"{variable.name} must list each of the study's levels once: {', '.join(levels)}"
            )
        levels = ordered
    if len(levels) == 1 and not full:
        raise InputError(f"{variable.name} has only the level {levels[0]!r}; list others, or remove the term")
    reference = levels[0] if variable.reference is None else _find_level(variable, levels, variable.reference)
    return [
        (
            f"{variable.name}[{'' if full else 'T.'}{level}]",
            Factor(variable.key, variable.column, level=level),
        )
        for level in levels
        if full or level != reference
    ]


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
