"""A result in words and tables. The terminal, the report and the notebook all show these."""

import math
from dataclasses import dataclass
from typing import Any

from fedshot.protocol.wire import payload_bytes
from fedshot.results.result import Result
from fedshot.results.text import aligned, printable
from fedshot.v1.fedshot_pb2 import SubmitRequest

TYPICAL_ID = "x" * 8


@dataclass(frozen=True)
class Grid:
    header: list[str]
    rows: list[list[str]]


def summarise(result: Result, note: str = "") -> str:
    """The verdict comes last, where a terminal leaves it in view."""
    blocks = [printable(f"{result.formula}  ({result.family})"), _labelled(facts(result, note))]
    if method_facts(result):
        blocks.append(_labelled(method_facts(result)))
    if result.estimate:
        table = coefficients(result)
        blocks.append(aligned(table.header, table.rows))
    findings = [f"  {'!' if f.fatal else '-'} {printable(f.message)}" for f in result.findings]
    blocks.append("\n".join([f"Verdict: {verdict(result)}", *findings]))
    return "\n\n".join(blocks)


def verdict(result: Result) -> str:
    return "reliable" if result.reliable else "UNRELIABLE. Do not use these numbers."


def distance(result: Result) -> float | None:
    """z: the root mean square of (estimate - pooled) / the pooled fit's standard error."""
    if not (result.estimate and result.pooled and result.pooled_std_error):
        return None
    gaps = [(result.estimate[n] - result.pooled[n]) / e for n, e in result.pooled_std_error.items() if e > 0]
    return math.hypot(*gaps) / math.sqrt(len(gaps)) if gaps else None


def message_bytes(bits: int) -> int:
    """The size of a serialised `Submit` request with a payload of this many bits."""
    return SubmitRequest(plan=1, worker=TYPICAL_ID, payload=bytes(payload_bytes(bits)), bits=bits).ByteSize()


def facts(result: Result, note: str = "") -> dict[str, str]:
    bits, z = result.max_payload_bits or result.bits, distance(result)
    lines = {
        "Method": f"{result.method}: {result.reason}" if result.reason else result.method,
        "Round": str(result.round),
        "Workers": _who(result, note),
        "Payload": f"{bits:,} bits ({payload_bytes(bits):,} byte{'s' * (bits > 8)}) a worker, "
        f"of a budget of {result.bits:,}",
        "On the wire": f"{message_bytes(bits):,} bytes a message with an {len(TYPICAL_ID)}-byte id, "
        "and some hundreds more for a gRPC connection",
        "Privacy": result.privacy,
    }
    if result.widening is not None:
        lines["Intervals"] = f"up to {result.widening:.2f} times as wide as with all rows in one place"
    if z is not None:
        lines["Pooled fit"] = f"z = {z:.2f}, the root mean square distance from it in its standard errors"
    return lines


def _who(result: Result, note: str) -> str:
    """A rehearsal's note says more of the dropped rows than the signals do."""
    parts = [f"{result.workers:,}" + (f", with {result.rows:,} rows" if result.rows else "")]
    if result.abstained:
        parts.append(f"{result.abstained:,} more abstained")
    if note or result.dropped:
        parts.append(note or f"they dropped {result.dropped:,} more rows for missing values")
    return "; ".join(parts)


def coefficients(result: Result) -> Grid:
    columns = {"estimate": result.estimate, "std error": result.std_error}
    if result.interval:
        columns["95% from"] = {name: ends[0] for name, ends in result.interval.items()}
        columns["to"] = {name: ends[1] for name, ends in result.interval.items()}
    columns["pooled fit"] = result.pooled
    for rule in ("grid", "refined"):  # MRE-C has two answers; show the one that is not the estimate too
        if result.details.get(f"{rule}_estimate") != result.estimate:
            columns[f"{rule} answer"] = result.details.get(f"{rule}_estimate")
    shown = {title: values for title, values in columns.items() if values}
    rows = [[name, *(number(values[name]) for values in shown.values())] for name in result.estimate]
    return Grid(["term", *shown], rows)


def method_facts(result: Result) -> dict[str, str]:
    details: dict[str, Any] = result.details
    lines = {}
    if vote := details.get("vote"):
        votes = [candidate["votes"] for candidate in vote["leading"]]
        lines["Vote"] = (
            f"s* has {votes[0]:,} of {result.workers:,} votes; "
            f"{vote['candidates']:,} of {vote['grid_points']:,} grid points got any"
        )
    if parts := details.get("sub_signals"):
        lines["Sub-signals"] = (
            f"{parts['per_worker']:,} a worker; {parts['kept']:,} kept, {parts['eliminated']:,} eliminated"
        )
    if levels := details.get("levels"):
        lines["Nodes filled"] = ", ".join(f"{level['filled']:,}/{level['nodes']:,}" for level in levels)
        lines["Nodes filled"] += ", by level"
    if waves := details.get("waves"):
        sizes = [wave["workers"] for wave in waves]
        lines["Waves"] = f"{len(waves)}, of {min(sizes):,} to {max(sizes):,} workers each"
    return lines


def number(value: float) -> str:
    return f"{value:#.5g}".removesuffix(".") if not 1e5 <= abs(value) < 1e9 else f"{value:.0f}"


def _labelled(lines: dict[str, str]) -> str:
    return "\n".join(f"{label:<14}{printable(text)}" for label, text in lines.items())
