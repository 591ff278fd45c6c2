"""Keeps the panel's forecast in step with the settings of the tab that was last in use."""

from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from app.engine.resolve import Resolved
from app.errors import StudioError
from app.planning import Plan
from app.requests import Values
from components.pictures import outline
from components.studio import Form, Studio, is_owner, on
from components.task_tab import TaskTab


class Question(NamedTuple):
    """What to plan for: a task, and some fields of its request."""

    task: str
    fields: Values


class Forecasts:
    def __init__(self, studio: Studio, first_task: str) -> None:
        self._studio = studio
        self.task = gr.State(first_task)  # of the tab in use; whoever switches tabs sets it
        self.question = gr.State(Question(first_task, {}))
        self.answer = gr.State(None)  # a Plan, or why there is none

    def follow(self, tab: TaskTab, opened: list[Any]) -> None:
        def update(values: Form, request: gr.Request) -> tuple[Any, Any]:
            if values["task"] != tab.kind:  # restoring a PNG reports changes in every tab
                return gr.skip(), gr.skip()
            try:
                question = question_of(self._studio, tab, values)
            except StudioError as cause:
                return gr.skip(), str(cause)
            return question, self._answer(question, request)

        inputs, outputs = tab.sizing | {"task": self.task}, [self.question, self.answer]
        changes = [tab.filled.change]
        changes += [w.blur if key == "prompt" else w.change for key, w in tab.sizing.items()]
        on(changes, update, inputs, outputs, trigger_mode="always_last")
        in_use = on(opened, lambda *_: tab.kind, {"task": self.task}, self.task)
        on([in_use.success], update, inputs, outputs)

    def renew_on(self, trigger: Any) -> None:
        def renew(values: Form, request: gr.Request) -> Plan | str:
            return self._answer(values["question"], request)

        on([trigger], renew, {"question": self.question}, self.answer)

    def _answer(self, question: Question, request: gr.Request) -> Plan | str:
        engine = self._studio.engine
        try:
            subject = subject_of(self._studio, question, is_owner(request))
            return engine.planner(subject, engine.hardware).plan()
        except StudioError as cause:
            return str(cause)


def question_of(studio: Studio, tab: TaskTab, sizing: Form) -> Question:
    """Outlines stand in for the pictures, so that a large photo does not slow the forecast."""
    values = {
        key: outline(studio.engine.pool, v) if isinstance(v, Path) else v
        for key, v in sizing.items()
    }
    return Question(tab.kind, tab.request_fields(values) | tab.sizing_prompts(values))


def subject_of(studio: Studio, question: Question, owner: bool) -> Resolved:
    return studio.engine.subject(question.task, question.fields, owner, typical=True)
