"""Opening a state: to read it as it is, or to start or resume its study."""

import secrets

from fedshot.errors import InputError
from fedshot.protocol.plan import Plan
from fedshot.study import Study
from fedshot_server.state.head import Head, Stage, Terms
from fedshot_server.state.tables import VERSION, Tables
from fedshot_server.state.version_1 import Version1, migrate
from fedshot_server.stores.base import Damaged, Store


def open_to_read(store: Store) -> Tables:
    """Inside a transaction."""
    if not store.exists():
        raise InputError(f"{store.name} holds no study")
    return Version1(store) if _version(store) == 1 else Tables(store)


def open_to_serve(store: Store, plan: Plan, force: bool) -> Tables:
    """Start `plan`'s study in an empty store, or resume it under new terms. A refusal changes nothing."""
    tables, terms = Tables(store), Terms.of(plan.study)
    with store.transaction():
        is_new = not store.exists()
        if is_new:
            tables.create(Head(run=1 + secrets.randbits(62), terms=terms), [plan.data])
        elif _version(store) == 1:
            migrate(store)
        _require_same_study(Plan.from_bytes(tables.plan(0)).study, plan.study, store.name)
        head = tables.head()
        has_new_deadline = is_new or terms.deadline != head.terms.deadline
        if has_new_deadline and terms.past_deadline and head.stage is Stage.OPEN and not force:
            raise InputError(
                f"the deadline, {terms.deadline}, has passed, so no signal would be counted; "
                "move it, or serve with --force"
            )
        tables.save_head(_resumed(head, terms))
    store.start_serving()
    return tables


def _resumed(head: Head, terms: Terms) -> Head:
    resumed = head.changed(terms=terms)
    # An edit may be a slip, and a deadline may have passed while no worker could get in. Neither should
    # erase anything, so the operator has the last word.
    if head.stage is Stage.OPEN and resumed.closed and (terms != head.terms or terms.past_deadline):
        return resumed.changed(stage=Stage.HELD)
    return resumed.reopened()


def _version(store: Store) -> int:
    match store.run("SELECT version FROM fedshot_study"):
        case [(int(version),)] if version > VERSION:
            raise InputError(
                f"{store.name} has state version {version}, and this fedshot reads 1 and {VERSION}"
            )
        case [(int(version),)] if version >= 1:
            return version
    raise Damaged(store.name, "its head cannot be found")


def _require_same_study(stored: Study, given: Study, name: str) -> None:
    fixed = [key for key in Study.__struct_fields__ if key not in Terms.__struct_fields__]
    if changed := [key for key in fixed if getattr(stored, key) != getattr(given, key)]:
        raise InputError(
            f"{name} holds a different study (it differs in {', '.join(changed)}); undo that to keep its "
            "signals, or give this study a state of its own with --state"
        )
