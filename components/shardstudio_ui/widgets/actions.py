"""Lists that the server draws as HTML, with buttons that name an action and its subject."""

from html import escape
from typing import Any

import gradio as gr

from shardstudio.store.erasing import Kept
from shardstudio_ui.widgets import mounted

_KEPT_BY_PAGE = (
    "A tab still has one of its pictures, which goes when you take it out. If Undo can bring it "
    "back, it goes after you close that page."
)
_KEPT_BY_JOB = (
    "Another job still uses one of its input pictures. To remove that too, delete that job's "
    "pictures, or press Remove beside it in the queue."
)


def action_list(elem_id: str) -> Any:
    """Its ``click`` has the action."""
    return gr.HTML(elem_id=elem_id, js_on_load=mounted("actions"))


def button(action: str, subject: str, content: str, **attributes: str | bool) -> str:
    """``content`` is markup. An attribute's underscores become dashes, and False leaves it out."""
    named = {"data_action": action, "data_subject": subject} | attributes
    text = " ".join(
        f'{name.strip("_").replace("_", "-")}="{"" if value is True else escape(value)}"'
        for name, value in named.items()
        if value is not False
    )
    return f'<button type="button" {text}>{content}</button>'


def action_of(event: gr.EventData) -> tuple[str, str]:
    return str(getattr(event, "action", "")), str(getattr(event, "subject", ""))


def say_what_stays(done: str, kept: Kept) -> None:
    """Why Delete or Remove has left an input picture."""
    if kept.by_job:
        gr.Info(f"{done} {_KEPT_BY_JOB}")
    elif kept.by_page:
        gr.Info(f"{done} {_KEPT_BY_PAGE}")
