"""Lays out the tabs and the panel, and wires what passes between them."""

import re
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from app import catalog
from app.errors import BadInput, StudioError, without_secrets
from app.imaging.metadata import read_record
from components import api
from components.controls import Question
from components.flux_tab import FluxTab
from components.hardware_tab import HardwareTab
from components.history_tab import HistoryTab
from components.inpaint_tab import InpaintTab
from components.panel import panel_html
from components.studio import PRIVATE, Form, Studio, error, explained, is_owner, on, visitor_of

Tab = FluxTab | InpaintTab


def theme() -> Any:
    """System fonts, so that loading the page asks nothing of any other server."""
    return gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "monospace")],
        radius_size="md",
    ).set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")


def build(studio: Studio) -> Any:
    with gr.Blocks(title="Shard Studio", analytics_enabled=False, fill_width=True) as blocks:
        with gr.Row(elem_id="top"):
            gr.HTML("<h1>Shard Studio</h1><p>One model, all of your GPUs.</p>", elem_id="brand")
            restore = gr.UploadButton(
                "Restore settings from a PNG", size="sm", scale=0, min_width=210, elem_id="restore"
            )
        if banner := _banner(studio):
            gr.HTML(banner, elem_id="banner")
        question, forecast = gr.State(None), gr.State(None)
        with gr.Row(elem_id="body"):
            with gr.Column(scale=5, min_width=320), gr.Tabs() as switch:
                with gr.Tab("Flux ControlNet", id="flux") as flux_tab:
                    flux = FluxTab(studio)
                with gr.Tab("SDXL inpainting", id="inpaint") as inpaint_tab:
                    inpaint = InpaintTab(studio)
                with gr.Tab("History", id="history") as tab:
                    history = HistoryTab(studio, tab)
                with gr.Tab("Hardware", id="hardware") as tab:
                    hardware = HardwareTab(studio, tab, question)
            with gr.Column(scale=2, min_width=320, elem_id="side"):
                unloaded = _panel(studio, blocks, forecast)
        gr.HTML(_licences(studio), elem_id="licences")
        _forecasts(studio, flux, [blocks.load, flux_tab.select], question, forecast)
        _forecasts(studio, inpaint, [inpaint_tab.select], question, forecast)
        for event in (hardware.applied, unloaded):
            on(
                [event.success],
                lambda values, request: _forecast(studio, values["question"], request),
                {"question": question},
                forecast,
            )
        for source in (flux.results, inpaint.results, history):
            for button, target in ((source.to_flux, flux), (source.to_inpaint, inpaint)):
                button.click(
                    _sender(target, switch),
                    source.chosen,
                    [switch, *target.take_outputs],
                    **PRIVATE,
                )
        _restoring(
            {"flux": flux, "inpaint": inpaint},
            switch,
            [(restore.upload, restore), (history.restore.click, history.chosen)],
        )
        api.add_endpoints(studio, blocks)
    return blocks


def _panel(studio: Studio, blocks: Any, forecast: Any) -> Any:
    """Returns the event of Unload."""
    panel = gr.HTML(panel_html(studio.watcher.status(), None), elem_id="panel")
    unload = gr.Button(
        "Unload the models", size="sm", elem_id="unload", visible=not studio.settings.shared
    )

    async def tick(planned: Any) -> str:  # async, so that it never queues for a thread
        return panel_html(studio.watcher.status(), planned)

    def unloaded(request: gr.Request) -> None:
        with explained():
            studio.engine.unload(visitor_of(request))

    def show_unload(request: gr.Request) -> Any:
        return gr.update(visible=is_owner(request))

    gr.Timer(1).tick(
        tick,
        forecast,
        panel,
        api_name="panel",
        api_visibility="undocumented",
        show_progress="hidden",
    )
    blocks.load(show_unload, None, unload, **PRIVATE)
    return unload.click(unloaded, api_name="unload", **PRIVATE)


def _forecast(studio: Studio, question: Question | None, request: gr.Request) -> Any:
    engine = studio.engine
    try:
        task, values = question or ("flux", {})
        subject = engine.subject(task, values, is_owner(request), typical=True)
        return engine.planner(subject, engine.hardware).plan()
    except StudioError as cause:
        return str(cause)


def _forecasts(studio: Studio, tab: Tab, triggers: list[Any], question: Any, forecast: Any) -> None:
    def update(values: Form, request: gr.Request) -> tuple[Any, Any]:
        try:
            asked = tab.question(values)
        except StudioError as cause:
            return gr.skip(), str(cause)
        return asked, _forecast(studio, asked, request)

    changes = [component.change for name, component in tab.sizing.items() if "weight" not in name]
    on([*triggers, *changes], update, tab.sizing, [question, forecast], trigger_mode="always_last")


def _sender(target: Tab, switch: Any) -> Any:
    def send(path: Path | None, request: gr.Request) -> dict[Any, Any]:
        if path is None:
            raise error("Choose a picture first.")
        with explained():
            return target.take(path, request) | {switch: gr.Tabs(selected=target.kind)}

    return send


def _restoring(tabs: dict[str, Tab], switch: Any, sources: list[tuple[Any, Any]]) -> None:
    not_settings = ("image", "strokes", "original", "mask_file")

    def restore(path: str | Path) -> dict[Any, Any]:
        with explained():
            record = read_record(Path(path))
            tab = tabs[record["pipeline"]]
            try:
                values = tab.restored(record)
            except (KeyError, TypeError, ValueError, IndexError):
                raise BadInput(f"The settings in '{Path(path).name}' are damaged.") from None
        gr.Info("Settings restored. A PNG does not hold its input picture or mask.")
        return {tab.form[name]: value for name, value in values.items()} | {
            switch: gr.Tabs(selected=tab.kind)
        }

    outputs = [
        c
        for tab in tabs.values()
        for name, c in tab.form.items()
        if not name.startswith(not_settings)
    ]
    for trigger, source in sources:
        trigger(restore, source, [switch, *outputs], **PRIVATE)


def _banner(studio: Studio) -> str:
    settings, fault, parts = studio.settings, studio.engine.fleet.host.fault, []
    if settings.on_zero_gpu:
        parts.append(
            "<b>ZeroGPU is not supported:</b> it lends one GPU for a single call, and Shard Studio "
            "keeps models on several between calls. Choose hardware such as a10g-largex2."
        )
    if count := len(settings.virtual_gpus):
        why = "" if "virtual_gpus" in settings.given or fault else "No GPU was found. "
        parts.append(f"{why}<b>Running on {count} virtual GPU{'s' * (count > 1)}</b>, on the CPU.")
    if settings.demo:
        parts.append(
            "These are <b>toy demo models</b> that draw shapes at 64 pixels. They know red, "
            "orange, yellow, green, cyan, blue, purple, pink, white and black, and circle, square, "
            "triangle, diamond and star, as in “a red star on blue”. For FLUX.1 and SDXL, start on "
            "NVIDIA GPUs, without <code>--demo</code> and with <code>HF_TOKEN</code> set."
        )
    notice = f'<p class="{"demo" * settings.demo}">{" ".join(parts)}</p>' if parts else ""
    return (
        _fault_html(without_secrets(fault) if settings.shared else fault) + notice
        if fault
        else notice
    )


def _fault_html(fault: str) -> str:
    text = re.sub("`(.*?)`", r"<code>\1</code>", escape(fault))
    return f'<p class="fault" role="alert"><b>Your GPUs are not in use.</b> {text}</p>'


def _licences(studio: Studio) -> str:
    by_licence: dict[str, list[str]] = {}
    for entry in catalog.CATALOG.values():
        if entry.demo == studio.settings.demo or entry.kind == "depth":
            by_licence.setdefault(entry.licence, []).append(entry.title)
    items = (
        f"<b>{escape(name)}</b>: {escape(', '.join(titles))}."
        for name, titles in by_licence.items()
    )
    return f'<p class="hint">Model licences. {" ".join(items)}</p>'
