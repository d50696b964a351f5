"""[analyst] The method for a study that names none, from the study alone."""

from fedshot.methods.budget import FLEET_BITS, has_few_workers
from fedshot.methods.exact import fine_bits
from fedshot.protocol.plan import Plan
from fedshot.protocol.schedule import smallest_wave


def choose_method(draft: Plan) -> tuple[str, str]:
    """The method, and why in one line."""
    study, model, d = draft.study, draft.model, draft.d
    if not study.downlink:
        return "surrogate", "there is no downlink, so all workers answer one plan"
    if study.workers is None:
        return "surrogate", "the study does not give `workers`, which waves needs"
    if study.workers < 2 * smallest_wave(study):
        return "surrogate", "there are too few sites for waves, and each can describe its loss in full"
    if study.epsilon is not None:
        return "waves", "gradients near the answer are small, so they need the least privacy noise"
    if has_few_workers(draft):
        if model.quadratic:
            return "surrogate", "squared loss is a quadratic, which each worker can send whole"
        return "waves", "a site's polynomial follows its loss best near the answer from the sites before it"
    if study.faulty:
        return "waves", "gradients near the answer are small, so one signal can be held to a narrow range"
    if not model.quadratic:
        return (
            "waves",
            f"{study.family} loss is close to a quadratic only near the answer, which early waves find",
        )
    if fine_bits(draft) <= (study.bits or FLEET_BITS * d):
        return "surrogate", "squared loss is a quadratic, and a worker's whole quadratic fits the budget"
    return "waves", "a worker's whole quadratic does not fit the budget, and its gradient does"
