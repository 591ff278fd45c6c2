"""Refuses Hardware settings under which no job could run."""

from collections.abc import Iterator

from shardstudio import pipelines
from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.errors import BadInput, StudioError
from shardstudio.planning import Plan
from shardstudio.planning.strategies import check_strategy
from shardstudio.settings import Hardware
from shardstudio_ui.studio import Studio
from shardstudio_ui.tabs.form.forecasts import Question, subject_of


def check(studio: Studio, hardware: Hardware, question: Question) -> None:
    """The last tab's job may be at fault itself, so each task's usual job gets a try too."""
    engine = studio.engine
    check_strategy(engine.fleet.host, hardware)
    refusals = []
    for subject in _subjects(studio, question):
        outcome = plans.outcome(engine.planner(subject, hardware))
        if isinstance(outcome, Plan):
            return
        refusals.append((subject, outcome))
    # If nothing runs without these settings either, they are not the cause.
    plain = Hardware(gpus=hardware.gpus, reserve=hardware.reserve)
    for subject, reason in refusals:
        if isinstance(plans.outcome(engine.planner(subject, plain)), Plan):
            raise BadInput(f"No job could run with these settings. {reason}")


def _subjects(studio: Studio, question: Question) -> Iterator[Resolved]:
    for asked in (question, *(Question(task, {}) for task in pipelines.tasks())):
        try:
            yield subject_of(studio, asked, owner=True)
        except StudioError:  # the forecast says what is wrong with that job
            continue
