"""``serve``: starts the engine and the page, and ends both."""

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from shardstudio.engine import Engine
from shardstudio.engine.fleet import hosts, processes
from shardstudio.engine.status import Watcher
from shardstudio.errors import BadInput
from shardstudio.planning import Host
from shardstudio.planning.strategies import check_strategy
from shardstudio.settings import Settings
from shardstudio.settings.tab_choices import restore_hardware
from shardstudio.store import Store
from shardstudio.units import MIB
from shardstudio_ui.files import Files, Uploads
from shardstudio_ui.server import access

_SESSIONS = 1000  # Gradio keeps one for each page or client, 10,000 by default
_OTHER_EVENTS = 100
_FIRST_RUN_BYTES = 16 * MIB  # small enough that the demo models show on the bars


def serve(settings: Settings) -> int:
    with running(settings):
        while True:  # until a signal, which on Windows cannot end a wait for a lock
            time.sleep(0.5)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def _favour_quick_answers() -> None:
    gc.freeze()  # so that no collection stops the event loop to go through the libraries' objects
    sys.setswitchinterval(0.001)  # an answer waits this long at each turn while a job is planned


def _find_gpus(settings: Settings, abandon: Callable[[], bool]) -> tuple[Settings, Host]:
    found = None if settings.virtual_gpus else hosts.probe(settings, abandon)
    return hosts.detect(settings, fallback_bytes=_FIRST_RUN_BYTES, found=found)


@contextlib.contextmanager
def running(settings: Settings) -> Iterator[tuple[str, Engine]]:
    """Yields the page's address and its engine."""
    rules, secrets = access.decide(settings)
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(contextlib.closing(Files()))
        os.environ.update(
            GRADIO_TEMP_DIR=str(files.root),
            GRADIO_ANALYTICS_ENABLED="False",
            # Even with monitoring off, it would summarise its last 10,000 events after each one.
            GRADIO_ANALYTICS_MAX_EVENTS="100",
            GRADIO_ANALYTICS_CACHE_FREQUENCY=str(10**12),
        )
        over = threading.Event()  # so that Ctrl-C does not wait for the search
        with ThreadPoolExecutor(1) as pool:  # importing Gradio takes as long as finding the GPUs
            try:
                finding = pool.submit(_find_gpus, settings, over.is_set)
                from starlette.middleware import Middleware

                from shardstudio_ui import page
                from shardstudio_ui.openai_api import routes as openai_routes
                from shardstudio_ui.server import gradio_patches
                from shardstudio_ui.server.account import Account
                from shardstudio_ui.server.guard import Guard
                from shardstudio_ui.studio import Studio

                settings, host = processes.result_of(finding)
            finally:
                over.set()
        if host.fault:
            _warn(host.fault)
        if host.backend == "vgpu" and "strategy" not in settings.given:
            # They are there to show sharding, and `auto` would keep a toy model on one of them.
            settings = replace(settings, hardware=replace(settings.hardware, strategy="stages"))
        settings = restore_hardware(settings, functools.partial(check_strategy, host), _warn)
        store = Store.open(settings.data_dir)
        for notice in store.notices:
            _warn(notice)
        store.eraser.remove_copies = files.remove_copies
        engine = Engine(settings, host, store=store)
        stack.callback(engine.close)
        engine.fleet.measurements.start(settings.hardware)
        watcher = stack.enter_context(contextlib.closing(Watcher(engine)))
        studio = Studio(settings, engine, watcher, files)
        blocks, routes = page.build(studio)
        uploads = Uploads(files, settings.limits.max_visitor_uploads, engine.is_new)
        openai_api = openai_routes.build(studio, rules, uploads)
        guard = Middleware(Guard, rules, files, uploads, Account(rules, store), openai_api)
        gradio_patches.start_without_time_limit()
        gradio_patches.keep_first_upload()
        try:
            _, address, link = blocks.launch(
                server_name=settings.host,
                server_port=settings.port
                if "port" in settings.given or settings.on_space
                else None,
                share=settings.share and not settings.on_space,
                auth=rules.login,
                app_kwargs={"middleware": [guard], "routes": routes},
                # Gradio runs no more events than this at once, and each waiting call is one.
                max_threads=settings.limits.max_queue + _OTHER_EVENTS,
                max_file_size=settings.limits.max_upload,
                state_session_capacity=_SESSIONS,
                enable_monitoring=False,
                run_history=False,
                ssr_mode=False,  # its proxy would stand in front of the guard
                mcp_server=False,
                pwa=False,
                num_workers=0,  # likewise, they would serve files themselves
                footer_links=["api"],
                **page.look(),
                prevent_thread_lock=True,
                inbrowser=settings.open_browser,
                quiet=True,
                _frontend=False,  # or it exits unless the page answers it within three seconds
            )
        except OSError:
            raise BadInput(
                f"Cannot listen on {settings.host}, port {settings.port}. Choose another --port or "
                "--host."
            ) from None
        stack.callback(blocks.close, verbose=False)
        stack.callback(engine.close)  # first, as Gradio takes seconds to stop
        if waiting := len(engine.jobs()):
            how = "are paused" if engine.paused else "go on"
            print(f"Jobs from the last run {how}: {waiting}.", file=sys.stderr, flush=True)
        for line in (f"Shard Studio is at {link or address}", *secrets):
            print(line, file=sys.stdout, flush=True)
        threading.Thread(target=engine.resolver.library.read_all, daemon=True).start()
        if host.backend == "vgpu":
            processes.warm_up()
        _favour_quick_answers()
        yield address, engine
