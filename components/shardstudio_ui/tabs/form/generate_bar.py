"""Generate and Cancel, with the messages that stay in view beside them."""

import json
import re
from html import escape
from typing import Any

import gradio as gr

from shardstudio.engine.intake.downloads import Download
from shardstudio.engine.intake.job_settings import in_words
from shardstudio.imaging.metadata.foreign import listed
from shardstudio.requests.prompts.prompt_tags import without_tags
from shardstudio.requests.rendering import Rendering
from shardstudio_ui.studio import PRIVATE, Form, Studio, is_owner, on
from shardstudio_ui.tabs.form import batch_fold
from shardstudio_ui.widgets import hidden, in_browser
from shardstudio_ui.widgets.actions import action_list, action_of, button
from shardstudio_ui.widgets.pictures import parsed

# The forecast reads the prompt when it loses the focus.
_LEAVE_THE_PROMPT = """() => {
  const prompt = document.querySelector("#KIND-workspace textarea");
  prompt.focus({ preventScroll: true });
  prompt.blur();
}"""
_COMMAND = re.compile(r"`([^`]*)`|(--models-dir)")
_LICENCE = re.compile(r"https://(huggingface\.co/[\w./-]*\w)")
RENDERING = "rendering"


class GenerateBar:
    def __init__(self, studio: Studio, kind: str, form: Form) -> None:
        with gr.Column(elem_classes="actions", min_width=0):
            with gr.Column(elem_classes="messages", min_width=0):
                self.status = gr.HTML(elem_id=f"{kind}-status")
                self.download = action_list(f"{kind}-download")
                self.notice = gr.HTML(elem_id=f"{kind}-pictures-notice")
                with gr.Row(elem_classes="batch-notice"):
                    batch = gr.HTML(elem_id=f"{kind}-batch")
                    clear = gr.Button("Clear the batch", size="sm", scale=0, min_width=0)
                _lay_out_rendering(kind, form)
                self.tags = LoraTags(studio, kind)
            with gr.Row():
                self.generate = gr.Button(
                    "Generate",
                    variant="primary",
                    scale=3,
                    min_width=120,
                    elem_id=f"{kind}-generate",
                    elem_classes="generate",
                )
                self.cancel = gr.Button("Cancel", scale=1, min_width=80, elem_id=f"{kind}-cancel")
        batch_fold.announce(form, batch, clear)


class LoraTags:
    """The prompt's LoRA tags that cannot be used, and a button that drops them."""

    def __init__(self, studio: Studio, kind: str) -> None:
        self._resolver, self._kind = studio.engine.resolver, kind
        with gr.Row(elem_classes="batch-notice"):
            self._notice = gr.HTML(elem_id=f"{kind}-tags")
            self._drop = gr.Button("Drop the tag", size="sm", scale=0, min_width=0)

    def follow(self, prompt: Any, family: Any, generate: Any) -> None:
        """``family`` is the state that holds the family of the tab's model."""
        inputs, triggers = [prompt, family], [prompt.blur, family.change, generate.click]
        gr.on(triggers, self._html, inputs, self._notice, trigger_mode="always_last", **PRIVATE)
        dropped = self._drop.click(self._dropped, inputs, [prompt, self._notice], **PRIVATE)
        dropped.success(None, js=_LEAVE_THE_PROMPT.replace("KIND", self._kind))

    def _html(self, prompt: str | None, family: str | None, request: gr.Request) -> str:
        if not (names := self._resolver.unusable_tags(prompt or "", family, is_owner(request))):
            return ""
        return f'<p class="notice">No single LoRA for this model: {escape(listed(names))}.</p>'

    def _dropped(self, prompt: str | None, family: str | None, request: gr.Request) -> list[str]:
        names = self._resolver.unusable_tags(prompt or "", family, is_owner(request))
        prompt = without_tags(prompt or "", names)
        return [prompt, self._html(prompt, family, request)]


def follow_offer(notice: Any, model: Any) -> Any:
    """Returns a trigger for when the download notice's button has set the ``model`` list."""

    def choose(event: gr.EventData) -> str:
        return action_of(event)[1]

    return notice.click(choose, None, model, **PRIVATE).success


def download_html(download: Download | None) -> str:
    """What is not on the disk yet, and a button for a model that needs no token."""
    if download is None:
        return ""
    offer = ""
    if other := download.instead:
        offer = button("choose", other.name, f"Use {escape(other.title)}, which needs no token")
    text = _COMMAND.sub(r"<code>\1\2</code>", escape(download.text))
    text = _LICENCE.sub(r'<a href="\g<0>" target="_blank" rel="noopener">\1</a>', text)
    return f'<div class="notice download">{offer}<p>{text}</p></div>'


def _lay_out_rendering(kind: str, form: Form) -> None:
    """The server's settings that a restored picture was made with, where today's are others.

    They stay in view, since they hold for every job of the tab until they are dropped.
    """

    def show(values: Form, request: gr.Request) -> str:
        text = in_words(rendering_in(values))
        return text and f'<p class="notice">As in the restored picture: {escape(text)}.</p>'

    with gr.Row(elem_classes="batch-notice"):
        notice = gr.HTML(elem_id=f"{kind}-rendering")
        drop = gr.Button("Use the server's settings", size="sm", scale=0, min_width=0)
    form[RENDERING] = hidden({})
    on(
        [form[RENDERING].change],
        show,
        {RENDERING: form[RENDERING]},
        notice,
        trigger_mode="always_last",
    )
    in_browser([drop.click], '() => "{}"', None, form[RENDERING])


def rendering_value(rendering: Rendering) -> Form:
    return {RENDERING: json.dumps(rendering.given)}


def rendering_in(values: Form) -> Rendering:
    return Rendering.of(parsed(dict[str, Any], values.get(RENDERING) or "{}", "A restored setting"))
