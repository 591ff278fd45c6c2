"""The History tab: a visitor's own pictures, newest first."""

from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from app.engine import history
from app.errors import BadInput
from app.imaging.metadata import read_record
from app.imaging.parameters import parameters_text
from components.results import choose, send_buttons
from components.studio import PRIVATE, Studio, visitor_of

_PAGE = 24


class HistoryTab:
    def __init__(self, studio: Studio, tab: Any) -> None:
        self._studio = studio
        page, paths, self.chosen = gr.State(0), gr.State([]), gr.State(None)
        gallery = gr.Gallery(
            show_label=False,
            columns=6,
            height=520,
            object_fit="contain",
            interactive=False,
            buttons=["download", "fullscreen"],
            elem_id="history",
            elem_classes="result",
        )
        details = gr.HTML(elem_id="history-details")
        with gr.Row(visible=False) as actions:
            self.restore = gr.Button("Restore its settings", size="sm", variant="primary")
            self.sends = send_buttons("history")
        with gr.Row():
            newer, older = gr.Button("Newer", size="sm"), gr.Button("Older", size="sm")
        outputs = [page, paths, gallery, details, actions, newer, older]
        for trigger, move in ((tab.select, 0), (newer.click, -1), (older.click, 1)):
            trigger(self._turner(move), page, outputs, **PRIVATE)
        gallery.select(choose, paths, self.chosen, **PRIVATE).success(
            _details, self.chosen, [details, actions], **PRIVATE
        )

    def _turner(self, move: int) -> Any:
        def turn(page: int, request: gr.Request) -> tuple[Any, ...]:
            visitor, page = visitor_of(request), max(0, page + move) if move else 0
            folder = history.folder_of(self._studio.settings.data_dir, visitor)
            found = history.pictures(folder, page * _PAGE, _PAGE + 1)
            shown = [self._studio.files.publish(visitor, path) for path in found[:_PAGE]]
            hint = (
                "Choose a picture to see its settings."
                if found
                else "Your pictures will appear here."
            )
            return (
                page,
                found[:_PAGE],
                gr.update(value=shown, selected_index=None),
                f'<p class="hint">{hint}</p>',
                gr.update(visible=False),
                gr.update(interactive=page > 0),
                gr.update(interactive=len(found) > _PAGE),
            )

        return turn


def _details(path: Path) -> tuple[str, Any]:
    try:
        text = parameters_text(read_record(path))
    except (BadInput, KeyError, TypeError, IndexError):
        text = "This picture holds no settings."
    return f'<pre class="settings">{escape(text)}</pre>', gr.update(visible=True)
