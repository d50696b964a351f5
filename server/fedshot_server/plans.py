"""The first plan of a study, from wherever the analyst keeps it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedshot.errors import InputError
from fedshot.methods import build_estimator
from fedshot.protocol.plan import Plan
from fedshot.study import Study


def load_plan(source: Study | str | Path, overrides: Mapping[str, Any] | None = None) -> Plan:
    """From a study, a study file or a plan file (*.json).

    Serving a plan file gives exactly its fingerprint. Another machine or version may round a plan that it
    derives from the study differently.
    """
    if not isinstance(source, Study) and Path(source).suffix == ".json":
        if overrides:
            raise InputError("a plan file is frozen; change the study file instead")
        plan = Plan.from_file(source)
        if plan.wave:
            raise InputError(f"{source} is not the first plan of its study")
        build_estimator(plan)
        return plan

    from fedshot.api import plan_study
    from fedshot.study.file import load_study

    study = source if isinstance(source, Study) else load_study(Path(source), overrides or {})
    return plan_study(study)
