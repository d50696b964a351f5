"""What to do about a finding. Advice names only what the study has not done, and what bears on its method."""

from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Finding
from fedshot.protocol.typical import vague_columns
from fedshot.study import SMALLEST_FLEET

# These faults are the table's or the workers', and no fact about a column would mend them.
NOT_THE_STUDYS = {"abstained", "extra-workers", "separation"}


def next_round(plan: Plan) -> str:
    return (
        "run another round: add `--next next-plan.json` to `fedshot result` or `fedshot combine`, and have "
        f"the workers answer that plan (`fedshot fit --rounds {plan.round + 1}` rehearses it)"
    )


def for_noise(plan: Plan) -> str:
    """More bits buy MRE-C more sub-signals, and the others finer rounding, if the study made them scarce."""
    is_scarce = plan.study.bits is not None and plan.method not in ("average", "one-bit")
    return "raise `bits`" if is_scarce or plan.method == "mre-c" else next_round(plan)


def for_the_study(plan: Plan, workers: int, findings: list[Finding]) -> list[Finding]:
    """What a hand-written study left out. That is a likelier cause than the symptom that was found."""
    study, changes = plan.study, []
    if not {finding.kind for finding in findings if finding.fatal} - NOT_THE_STUDYS:
        return []
    if study.epsilon is None and workers < SMALLEST_FLEET and not study.has_sites:
        changes.append(f"set `workers = {workers}` if these are all the sites")
    elif study.workers is None:
        changes.append("give `workers`, which decides the method")
    # Sites describe their losses in their own terms, whatever the study says of the columns.
    if (vague := vague_columns(study)) and not study.has_sites:
        changes.append(f"give a rough `centre` and `spread` for {', '.join(vague)}")
    return [Finding("advice", f"in the next study, {', and '.join(changes)}", fatal=False)] if changes else []
