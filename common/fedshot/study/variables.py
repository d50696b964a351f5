"""One variable of a formula, such as log(x) or C(site), read against a closed list. Nothing is evaluated."""

import ast
import re
from dataclasses import dataclass, field, replace

from fedshot.table.transforms import FUNCTIONS, POWERS, variable_key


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


def read_variable(name: str, text: str) -> Variable:
    source = re.sub(r"`([^`]*)`", lambda quoted: f"Q({quoted[1]!r})", text)
    return _expression(name, ast.parse(source, mode="eval").body)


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
