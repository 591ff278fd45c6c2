"""Says which variant a single file is taken as, and keeps the user's correction."""

from shardstudio import pipelines
from shardstudio.cli.shared import say_note
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.requests.tasks import Values
from shardstudio.settings import Settings


def announce(task: str, values: Values, typed: str | None, settings: Settings) -> None:
    """``typed`` is the value of --variant. One that only a repeated picture gives is not kept."""
    if not values.get("model"):  # the defaults are no single files
        return
    resolver, kinds = Resolver(settings), pipelines.kinds_of(task)
    if typed and (assumption := resolver.assumption(task, values, owner=True)):
        assumption.correct(typed)
    if assumption := resolver.assumption(task, values, owner=True):
        assumption.check(kinds)
        remedy = "" if assumption.is_confirmed else f" {assumption.remedy}"
        say_note(assumption.statement + remedy)
