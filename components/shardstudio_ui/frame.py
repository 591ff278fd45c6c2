"""What stands round the tabs: the banner above them, and the column beside them."""

import re
from html import escape
from typing import Any

import gradio as gr

from shardstudio.engine.wording import counted
from shardstudio.errors import without_secrets
from shardstudio.settings import Settings
from shardstudio_ui.queue_view import QueueView
from shardstudio_ui.studio import PRIVATE, Studio, explained, is_owner, visitor_of
from shardstudio_ui.tabs.forecasts import Forecasts
from shardstudio_ui.widgets.live import Live, Part, Poll
from shardstudio_ui.widgets.panel import panel_html

_FOLD = (
    '<button type="button" id="fold-side" aria-expanded="true" title="Fold to bars, or unfold">'
    "GPUs</button>"
)
_DEMO = (
    "They draw shapes at 64 pixels. They know red, orange, yellow, green, cyan, blue, purple, "
    "pink, white and black, and circle, square, triangle, diamond and star, as in “a red star on "
    "blue”. Without a control picture, the toy Flux gets only the colours right. For the real "
    "models, start on NVIDIA GPUs, without <code>--demo</code> and with <code>HF_TOKEN</code> set."
)


def lay_out_side(
    studio: Studio, blocks: Any, forecasts: Forecasts, queue: QueueView, feed: Live
) -> None:
    """The GPU panel, Unload, and the queue."""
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


def banner_html(studio: Studio) -> str:
    """What the page says of the machine and of who is asking, in one line."""
    settings, fault = studio.settings, studio.engine.fleet.host.fault
    line = _machine_html(settings, bool(fault)) + _account_html(settings)
    line = f'<div class="line">{line}</div>' if line else ""
    if not fault:
        return line
    return _fault_html(without_secrets(fault) if settings.shared else fault) + line


def _machine_html(settings: Settings, has_fault: bool) -> str:
    text = ""
    if count := len(settings.virtual_gpus):
        why = "" if "virtual_gpus" in settings.given or has_fault else "No GPU was found. "
        text = f"{why}<b>Running on {counted(count, 'virtual GPU')}</b>, on the CPU. "
    if not settings.demo:
        return f'<div class="machine">{text}</div>' if text else ""
    return (
        f'<details class="machine demo"><summary>{text}These are <b>toy demo models</b>. '
        f"<u>What they can draw</u></summary><div>{_DEMO}</div></details>"
    )


def _account_html(settings: Settings) -> str:
    """Every visitor gets the same page, so its script says whether this one has given a key."""
    holder = (
        '<b class="for-owner">You are the owner.</b> '
        '<b class="for-key">You see an API key\'s pictures.</b> '
    )
    holder = holder if settings.shared else ""
    title = "This browser forgets its forms, and a visitor's History. Download what you want first."
    link = f'<a href="logout" target="_self" title="{title}">Log out</a>'
    if settings.has_login:
        return f'<div class="account">{holder}{link}</div>'
    return f'<div class="account for-either">{holder}{link}</div>' if holder else ""


def _fault_html(fault: str) -> str:
    text = re.sub("`(.*?)`", r"<code>\1</code>", escape(fault))
    return f'<p class="fault" role="alert"><b>Your GPUs are not in use.</b> {text}</p>'
