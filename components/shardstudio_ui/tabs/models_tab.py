"""The Models tab: what the models folders hold, and why a file there cannot be used."""

from collections import Counter
from html import escape
from typing import Any

import gradio as gr

from shardstudio.checkpoints.library import Library
from shardstudio.engine.engine import require_owner
from shardstudio.engine.wording import counted
from shardstudio.errors import without_secrets
from shardstudio_ui.studio import PRIVATE, Studio, explained, is_owner, visitor_of

_MOST_ROWS = 200
_WORDS = {
    "lora": "LoRA",
    "controlnet": "ControlNet",
    "vae": "VAE",
    "upscaler": "upscaler",
    "text_encoder": "text encoder",
    "text_encoder_2": "text encoder",
}


class ModelsTab:
    def __init__(self, studio: Studio, tab: Any) -> None:
        self._studio, self._library = studio, studio.engine.resolver.library
        refresh = gr.Button(
            "Refresh the list",
            size="sm",
            elem_id="models-refresh",
            visible=not studio.settings.shared,
        )
        listing = gr.HTML(elem_id="models-listing")
        tab.select(self._shown, None, [listing, refresh], **PRIVATE)
        self.refreshed = refresh.click(self._refreshed, None, [listing, refresh], **PRIVATE)

    def _refreshed(self, request: gr.Request) -> tuple[str, Any]:
        with explained():
            require_owner(visitor_of(request), "refresh the list of models")
        self._library.scan()
        self._library.read_all()
        return self._shown(request)

    def _shown(self, request: gr.Request) -> tuple[str, Any]:
        has_folders = bool(self._studio.settings.models_dir)
        if not is_owner(request):
            text = '<p class="hint">The owner of this server chooses the models on offer.</p>'
        elif has_folders:
            text = _listing_html(self._library)
        else:
            text = (
                '<p class="hint">To use your own checkpoints and LoRAs, start with '
                "<code>--models-dir</code> and your ComfyUI or Forge models folder.</p>"
            )
        return text, gr.update(visible=has_folders and is_owner(request))


def _listing_html(library: Library) -> str:
    counts = Counter(_WORDS.get(choice.kinds[0], "model") for choice in library.own)
    listed = ", ".join(counted(count, word) for word, count in counts.items())
    text = f"<p>Ready to choose: {listed or 'nothing'}.</p>"
    if unread := library.unread_count:
        text += f'<p class="notice">{unread:,} new files are still being read.</p>'
    if not (unusable := list(library.unusable.items())):
        return text
    rows = "".join(
        f"<tr><td>{escape(name)}</td><td>{escape(without_secrets(reason))}</td></tr>"
        for name, reason in unusable[:_MOST_ROWS]
    )
    text += (
        f'<div class="outlook"><table><tr><th>Cannot be used</th><th>Why</th></tr>{rows}</table>'
    )
    if len(unusable) > _MOST_ROWS:
        text += f'<p class="hint">And {len(unusable) - _MOST_ROWS:,} more.</p>'
    return f"{text}</div>"
