"""A formula expanded into data: columns, levels and transforms from a closed list. Plans carry it."""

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


class ExpandedFormula(Struct, frozen=True, omit_defaults=True):
    response: Factor
    terms: Annotated[tuple[Term, ...], Meta(min_length=1, max_length=limits.MAX_COEFFICIENTS)]
    offset: Factor | None = None

    @property
    def names(self) -> list[str]:
        return [term.name for term in self.terms]

    @property
    def is_intercept(self) -> list[bool]:
        """For each term."""
        return [not term.factors for term in self.terms]

    @property
    def roles(self) -> dict[str, Factor]:
        """The columns outside the design matrix, by the names in `Model.roles`."""
        return {"response": self.response} | ({"offset": self.offset} if self.offset else {})

    @property
    def predictors(self) -> list[Factor]:
        """What the linear predictor needs: the factors of the terms, and the offset. Each comes once."""
        factors = [factor for term in self.terms for factor in term.factors]
        return list(dict.fromkeys([*factors, *filter(None, [self.offset])]))

    @property
    def factors(self) -> list[Factor]:
        """All that is read from a table."""
        return list(dict.fromkeys([*self.roles.values(), *self.predictors]))
