"""Generate and Cancel, with the messages that stay in view beside them."""

import gradio as gr

from shardstudio_ui.studio import Form, Studio
from shardstudio_ui.tabs.form import batch_fold, download_notice, restored_settings
from shardstudio_ui.tabs.form.lora_tags import LoraTags


class GenerateBar:
    def __init__(self, studio: Studio, kind: str, form: Form) -> None:
        with gr.Column(elem_classes="actions", min_width=0):
            with gr.Column(elem_classes="messages", min_width=0):
                self.status = gr.HTML(elem_id=f"{kind}-status")
                self.download = download_notice.lay_out(kind)
                self.notice = gr.HTML(elem_id=f"{kind}-pictures-notice")
                with gr.Row(elem_classes="batch-notice"):
                    batch = gr.HTML(elem_id=f"{kind}-batch")
                    clear = gr.Button("Clear the batch", size="sm", scale=0, min_width=0)
                restored_settings.lay_out(kind, form)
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
