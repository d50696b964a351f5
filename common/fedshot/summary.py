"""A result in words and aligned text."""

from fedshot.result import Result


def summarise(result: Result) -> str:
    return str(result.estimate)
