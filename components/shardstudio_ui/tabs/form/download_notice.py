"""Beside Generate: what is not on the disk yet, and a button for a model that needs no token."""

import re
from html import escape
from typing import Any

import gradio as gr

from shardstudio.engine.intake.downloads import Download
from shardstudio_ui.studio import PRIVATE
from shardstudio_ui.widgets.actions import action_list, action_of, button

_COMMAND = re.compile(r"`([^`]*)`|(--models-dir)")
_LICENCE = re.compile(r"https://(huggingface\.co/[\w./-]*\w)")


def lay_out(kind: str) -> Any:
    return action_list(f"{kind}-download")


def chooses(notice: Any, model: Any) -> Any:
    """Returns a trigger for when its button has set the ``model`` list."""

    def choose(event: gr.EventData) -> str:
        return action_of(event)[1]

    return notice.click(choose, None, model, **PRIVATE).success


def html_of(download: Download | None) -> str:
    if download is None:
        return ""
    offer = ""
    if other := download.instead:
        offer = button("choose", other.name, f"Use {escape(other.title)}, which needs no token")
    text = _COMMAND.sub(r"<code>\1\2</code>", escape(download.text))
    text = _LICENCE.sub(r'<a href="\g<0>" target="_blank" rel="noopener">\1</a>', text)
    return f'<div class="notice download">{offer}<p>{text}</p></div>'
