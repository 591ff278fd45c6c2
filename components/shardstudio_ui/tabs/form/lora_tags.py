"""Beside Generate: the prompt's LoRA tags that cannot be used, and a button that drops them."""

from html import escape
from typing import Any

import gradio as gr

from shardstudio.imaging.metadata.foreign import listed
from shardstudio.requests.prompts.prompt_tags import without_tags
from shardstudio_ui.studio import PRIVATE, Studio, is_owner

# The forecast reads the prompt when it loses the focus.
_LEAVE_THE_PROMPT = """() => {
  const prompt = document.querySelector("#KIND-workspace textarea");
  prompt.focus({ preventScroll: true });
  prompt.blur();
}"""


class LoraTags:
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
