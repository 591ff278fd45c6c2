"""Lists that the server draws as HTML, with buttons that name an action and its subject."""

from html import escape
from typing import Any

import gradio as gr

from shardstudio_ui.widgets import mounted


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
