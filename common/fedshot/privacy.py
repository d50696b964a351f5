"""What the aggregator can learn, in one line."""

from fedshot.study import Study


def privacy_statement(study: Study) -> str:
    if study.epsilon is None:
        return "trusted aggregator: a signal may reveal its worker's rows to the aggregator"
    return (
        f"local differential privacy, epsilon {study.epsilon:g}: whatever a worker's rows, "
        f"no signal is more than e^{study.epsilon:g} times as likely as under other rows"
    )
