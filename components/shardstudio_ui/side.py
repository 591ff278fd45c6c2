"""The column beside the tabs: the GPU panel, Unload, and the queue."""

from typing import Any

import gradio as gr

from shardstudio_ui.queue_view import QueueView
from shardstudio_ui.studio import PRIVATE, Studio, explained, is_owner, visitor_of
from shardstudio_ui.tabs.forecasts import Forecasts
from shardstudio_ui.widgets.live import Live, Part, Poll
from shardstudio_ui.widgets.panel import panel_html

_FOLD = (
    '<button type="button" id="fold-side" aria-expanded="true" title="Fold to bars, or unfold">'
    "GPUs</button>"
)


def lay_out(
    studio: Studio, blocks: Any, forecasts: Forecasts, queue: QueueView, feed: Live
) -> None:
    with gr.Row(elem_id="side-top"):
        gr.HTML(_FOLD, js_on_load=None, apply_default_css=False)
        look = {"size": "sm", "scale": 0, "min_width": 0, "visible": not studio.settings.shared}
        unload = gr.Button("Unload the models", elem_id="unload", **look)
    panel = gr.HTML(panel_html(studio.watcher.status(), None), elem_id="panel")
    queue.render()

    def parts(poll: Poll) -> list[Part]:
        forecast, selected = forecasts.of(poll.session), studio.engine.hardware.gpus
        is_blocked = bool(forecast.download and forecast.download.is_blocked)
        html = panel_html(studio.watcher.status(), forecast.answer, selected, is_blocked)
        return [Part(panel, html), forecasts.conditions(poll)]

    def unloaded(request: gr.Request) -> None:
        with explained():
            studio.engine.unload(visitor_of(request))

    def show_unload(request: gr.Request) -> Any:
        return gr.update(visible=is_owner(request))

    feed.add(parts)
    blocks.load(show_unload, None, unload, **PRIVATE)
    forecasts.renew_on(unload.click(unloaded, api_name="unload", **PRIVATE).success)
