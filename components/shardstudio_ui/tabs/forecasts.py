"""Keeps the panel's forecast in step with the settings of the tab that was last in use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gradio as gr

from shardstudio.engine.intake.downloads import Download, download_for
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.errors import DoesNotFit, StudioError, without_secrets
from shardstudio.planning import Plan
from shardstudio.requests.rendering import Rendering
from shardstudio.requests.tasks import Values
from shardstudio_ui.studio import PRIVATE, Form, Studio, is_owner, on
from shardstudio_ui.tabs.form.generate_bar import RENDERING, download_html, rendering_in
from shardstudio_ui.tabs.task_tab import TaskTab
from shardstudio_ui.widgets import hidden, live
from shardstudio_ui.widgets.live import Part, PerPage, Poll


class Question(NamedTuple):
    """What to plan for: a task, and some fields of its request."""

    task: str
    fields: Values
    map_models: Mapping[str, str] | None = None  # of a restored picture, in place of the server's


@dataclass(eq=False)
class Forecast:
    """That of one open page."""

    answer: Plan | str | None = None  # a plan, or why there is none
    download: Download | None = None


class Forecasts:
    def __init__(self, studio: Studio, first_task: str) -> None:
        self._studio = studio
        self.task = gr.State(first_task)  # of the tab in use; whoever switches tabs sets it
        self.question = gr.State(Question(first_task, {}))
        self._forecasts = PerPage(Forecast)
        self._changes = 0  # of the machine, from any page
        self._conditions = hidden()

    def of(self, session: str) -> Forecast:
        return self._forecasts.of(session)

    def conditions(self, poll: Poll) -> Part:
        """A page asks when it opens, and again whenever the machine changes."""
        engine = self._studio.engine
        loaded = tuple(each for each in list(engine.fleet.deployments) if each.usable)
        # A job takes what is loaded if that serves, and each one corrects the estimates.
        jobs = loaded, id(engine.last_done), engine.fleet.measurements.running
        machine = self._changes, repr(engine.hardware), jobs
        return live.signal(self._conditions, (machine, self._forecasts.of(poll.session)))

    def renew_on(self, trigger: Any) -> None:
        def renew() -> None:
            self._changes += 1

        live.refresh_after(trigger(renew, **PRIVATE))

    def follow(self, tab: TaskTab, frame: Any) -> None:
        """``frame`` is its gr.Tab."""

        def update(values: Form, request: gr.Request) -> Any:
            if values["task"] != tab.kind:  # restoring a PNG reports changes in every tab
                return gr.skip()
            forecast = self._forecasts.of(request.session_hash)
            question = gr.skip()
            try:
                rendering = rendering_in(values)
                question = Question(tab.kind, tab.sizing_fields(values), rendering.map_models)
                forecast.answer, forecast.download = self._answer(question, rendering, request)
            except StudioError as cause:
                forecast.answer, forecast.download = without_secrets(str(cause)), None
            return question, download_html(forecast.download)

        restored = tab.form[RENDERING]
        inputs = tab.sizing | {"task": self.task, RENDERING: restored}
        changes = [self.task.change, self._conditions.change, restored.change]
        changes += [w.blur if key == "prompt" else w.change for key, w in tab.sizing.items()]
        outputs = [self.question, tab.download]
        live.refresh_after(on(changes, update, inputs, outputs, trigger_mode="always_last"))
        frame.select(lambda: tab.kind, None, self.task, **PRIVATE)

    def _answer(
        self, question: Question, rendering: Rendering, request: gr.Request
    ) -> tuple[Plan | str | None, Download | None]:
        engine, owner = self._studio.engine, is_owner(request)
        subject = subject_of(self._studio, question, owner)
        if not subject.work.tiles:  # so no model is loaded
            return None, None
        hardware = engine.hardware_for(rendering, subject)
        offered = [choice.name for choice in engine.resolver.choices(question.task, owner)]
        download = download_for(subject, engine.planner(subject, hardware), offered)
        try:
            plan = engine.fleet.forecast(subject.selection, subject.stack, subject.work, hardware)
        except DoesNotFit as cause:
            return without_secrets(str(cause)), download
        return plan, download


def subject_of(studio: Studio, question: Question, owner: bool) -> Resolved:
    task, fields, map_models = question
    return studio.engine.subject(task, fields, owner, map_models=map_models)
