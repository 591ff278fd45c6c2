"""Lays out the tabs and the panel, and wires what passes between them."""

from html import escape
from typing import Any

import gradio as gr
from starlette.routing import Route

from shardstudio.checkpoints import catalog
from shardstudio.settings import ASSETS
from shardstudio_ui.api import endpoints
from shardstudio_ui.frame import banner_html, lay_out_side
from shardstudio_ui.queue_view import QueueView
from shardstudio_ui.server import gradio_patches
from shardstudio_ui.server.routes import canvas_routes, download_route, picture_routes
from shardstudio_ui.studio import PRIVATE, Studio, is_owner
from shardstudio_ui.tabs.draw_tab import DrawTab
from shardstudio_ui.tabs.edit_tab import EditTab
from shardstudio_ui.tabs.filling import Filler
from shardstudio_ui.tabs.forecasts import Forecasts
from shardstudio_ui.tabs.hardware.tab import HardwareTab
from shardstudio_ui.tabs.history_tab import HistoryTab, follow_form_inputs
from shardstudio_ui.tabs.inpaint_tab import InpaintTab
from shardstudio_ui.tabs.models_tab import ModelsTab
from shardstudio_ui.tabs.task_tab import TaskTab
from shardstudio_ui.tabs.upscale_tab import UpscaleTab
from shardstudio_ui.widgets import live, widget
from shardstudio_ui.widgets.fields import keep_form

_TASK_TABS: tuple[type[TaskTab], ...] = (DrawTab, InpaintTab, EditTab, UpscaleTab)


def look() -> dict[str, Any]:
    """Arguments of ``launch``."""
    return {
        "theme": _theme(),
        "css_paths": sorted((ASSETS / "page").glob("*.css")),
        "favicon_path": ASSETS / "icon.svg",
    }


def _theme() -> Any:
    """System fonts, so that loading the page asks nothing of any other server."""
    return gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "monospace")],
        radius_size="md",
    ).set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")


def build(studio: Studio) -> tuple[Any, list[Route]]:
    """The Blocks, and the routes that they need beside Gradio's."""
    with gr.Blocks(title="Shard Studio", analytics_enabled=False, fill_width=True) as blocks:
        widget("page", "page-script")
        if banner := banner_html(studio):
            gr.HTML(banner, elem_id="banner")
        store_notices = gr.HTML(elem_id="store-notices", visible=False)
        restored = gr.HTML(elem_id="restored", visible=False)
        with gr.Row(elem_id="top"):
            gr.HTML("<h1>Shard Studio</h1>", elem_id="brand")
            restore = gr.UploadButton(
                "Restore from a picture",
                size="sm",
                scale=0,
                min_width=0,
                elem_id="restore",
            )
        forecasts = Forecasts(studio, _TASK_TABS[0].task.kind)
        tabs: dict[str, TaskTab] = {}
        queue, feed = QueueView(studio), live.Live()
        with gr.Row(elem_id="body"):
            with gr.Column(min_width=0, elem_id="main"), gr.Tabs() as switch:
                for tab_type in _TASK_TABS:
                    with _tab(tab_type.title, tab_type.task.kind) as frame:
                        tab = tab_type(studio, queue, frame)
                    forecasts.follow(tab, frame)
                    keep_form(studio, blocks, tab.kind, tab.form)
                    tabs[tab.kind] = tab
                with _tab("History", "history") as frame:
                    titles = {kind: tab.title for kind, tab in tabs.items()}
                    in_forms = follow_form_inputs(studio, blocks, tabs.values())
                    history = HistoryTab(studio, frame, titles, feed, in_forms)
                keep_form(studio, blocks, "history", history.filters)
                with gr.Tab("Models", id="models") as frame:
                    models = ModelsTab(studio, frame)
                with gr.Tab("Hardware", id="hardware") as frame:
                    hardware = HardwareTab(studio, frame, forecasts.question)
            with gr.Column(min_width=0, elem_id="side"):
                lay_out_side(studio, blocks, forecasts, queue, feed)
        gr.HTML(_licences(studio), elem_id="licences")
        forecasts.renew_on(hardware.applied.success)
        forecasts.renew_on(models.refreshed.success)
        filler = Filler(studio, tabs, switch, forecasts.task)
        queue.wire(feed, filler.switch_to, filler.switches)
        _for_the_owner(studio, blocks, tabs, store_notices)
        for task, tab in tabs.items():
            filler.send_from(tab.results.viewer)
            filler.send_on(history.sends[task], history.chosen, task)
        filler.restore_on(restore.upload, restore, restored)
        filler.restore_on(history.restore.click, history.chosen, restored)
        live.start_on(blocks.load)
        endpoints.add_endpoints(studio, blocks)
    gradio_patches.intercept(blocks, gradio_patches.keep_conversions)
    gradio_patches.without_deep_links(blocks)
    gradio_patches.load_tree_script()
    blocks.queue(api_open=False, default_concurrency_limit=None)
    gradio_patches.poll_less_often(blocks)
    gradio_patches.forget_old_sessions(blocks)
    return blocks, [
        *picture_routes(studio),
        *canvas_routes(studio),
        download_route(studio),
        feed.route(),
    ]


def _tab(title: str, name: str) -> Any:
    """Its widgets exist before it is opened, so that they report it when they are filled."""
    return gr.Tab(title, id=name, render_children=True)


def _for_the_owner(studio: Studio, blocks: Any, tabs: dict[str, TaskTab], notices: Any) -> None:
    """The page is built as a visitor sees it."""
    counts = [tab.fields["count"] for tab in tabs.values()]

    def show(request: gr.Request) -> Any:
        if not is_owner(request):
            return gr.skip()
        most = max(2, studio.settings.count_limit(owner=True)[0])
        text = "".join(f'<p class="notice">{escape(n)}</p>' for n in studio.engine.store.notices)
        updates = {count: gr.update(maximum=most) for count in counts if count.maximum < most}
        return updates | {notices: gr.update(value=text, visible=bool(text))}

    blocks.load(show, None, [notices, *counts], **PRIVATE)


def _licences(studio: Studio) -> str:
    by_licence: dict[str, list[str]] = {}
    for entry in catalog.CATALOG.values():
        if entry.demo == studio.settings.demo or entry.family is None:
            by_licence.setdefault(entry.licence, []).append(entry.title)
    items = (
        f"<b>{escape(name)}</b>: {escape(', '.join(titles))}."
        for name, titles in by_licence.items()
    )
    return f'<p class="hint">Model licences. {" ".join(items)}</p>'
