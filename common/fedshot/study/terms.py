"""A parsed formula, as data: columns, levels and transforms from a closed list."""

from typing import Annotated

from msgspec import Meta, Struct

from fedshot import limits


class Factor(Struct, frozen=True, omit_defaults=True):
    """One number a row: a transformed column or, with a level, 1 where the column has that level."""

    variable: str  # its key in the study's columns
    column: str
    transform: str = "identity"
    level: str | None = None


class Term(Struct, frozen=True):
    """One column of the design matrix: the product of its factors. The intercept has none."""

    name: str
    factors: tuple[Factor, ...]


class Model(Struct, frozen=True, omit_defaults=True):
    response: Factor
    terms: Annotated[tuple[Term, ...], Meta(min_length=1, max_length=limits.MAX_COEFFICIENTS)]
    offset: Factor | None = None

    @property
    def names(self) -> list[str]:
        return [term.name for term in self.terms]

    @property
    def predictors(self) -> list[Factor]:
        """Those of the terms and the offset, each once."""
        factors = [factor for term in self.terms for factor in term.factors]
        return list(dict.fromkeys([*factors, *filter(None, [self.offset])]))

    @property
    def factors(self) -> list[Factor]:
        """All that is read from a table."""
        return [self.response, *self.predictors]
