import atexit
import contextlib
import gc
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings

from tests.mock_hub import MockHub

# Set before huggingface_hub is imported, here or in a worker: no test can reach the real Hub.
_hub, _home = MockHub(), tempfile.mkdtemp(prefix="hub-home-")
_state = tempfile.mkdtemp(prefix="studio-state-")
_config = tempfile.mkdtemp(prefix="studio-config-")
for folder in (_home, _state, _config):
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "SHARD_", "SPACE", "SSL_"))]:
    del os.environ[name]
# Tracing a network takes seconds, so all processes of one run share what they have traced.
if "TRACED_PROFILES" not in os.environ:
    os.environ["TRACED_PROFILES"] = tempfile.mkdtemp(prefix="studio-profiles-")
    atexit.register(shutil.rmtree, os.environ["TRACED_PROFILES"], ignore_errors=True)
Path(_state, "shardstudio").mkdir()
with contextlib.suppress(OSError):  # Windows may allow no links, and Wine silently makes none
    Path(_state, "shardstudio/profiles").symlink_to(os.environ["TRACED_PROFILES"])
_has_links = Path(_state, "shardstudio/profiles").exists()
_root = Path(__file__).parents[1]
os.environ.update(
    # The processes that tests start must run this checkout, whatever is installed.
    PYTHONPATH=os.pathsep.join(map(str, (_root / "app", _root / "components", _root))),
    HF_ENDPOINT=_hub.address,
    HF_HOME=_home,
    XDG_CACHE_HOME=_state,  # the measured speeds
    XDG_STATE_HOME=_state,  # the workers' log
    XDG_CONFIG_HOME=_config,  # the settings file
    WIN_PD_OVERRIDE_LOCAL_APPDATA=_config,  # all three, on Windows
    SSL_CERT_DIR=_state,  # none is needed, and each HTTP client would read them all
    HF_HUB_DISABLE_SYMLINKS=str(not _has_links),
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    USE_HUB_KERNELS="NO",
    GRADIO_ANALYTICS_ENABLED="False",
    TRANSFORMERS_VERBOSITY="error",
    # One thread each lets two test processes share two cores, and keeps sums in a fixed order.
    OMP_NUM_THREADS="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Threads that share the interpreter's lock lose a fifth of their time when on two cores."""
    worker = getattr(config, "workerinput", None)
    if worker and config.option.markexpr == "not slow" and hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) == worker["workercount"]:
            os.sched_setaffinity(0, {cores[int(worker["workerid"].removeprefix("gw"))]})
            # Or gloo's thread, which spins, would push aside the rank that it waits for.
            with contextlib.suppress(OSError):  # a sandbox may refuse
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"engines", "studio", "space"} & set(item.fixturenames):
            item.add_marker(pytest.mark.workers)


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix" if sys.platform == "win32" else "windows"):
        pytest.skip("is for another operating system")
    if item.get_closest_marker("measures") and sys.platform == "win32":
        pytest.skip("int8 is too slow on this CPU torch")
    if item.get_closest_marker("links") and not _has_links:
        pytest.skip("needs symbolic links")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a CUDA GPU")


def pytest_collection_finish():
    from shardstudio.engine.fleet import processes

    processes._PRELOADED.append("tests.preloaded")
    gc.freeze()  # so that collections pass over the millions of objects that torch and Gradio hold
    gc.set_threshold(20_000)  # quicker, and a forecast cannot lean on a collection


@pytest.fixture(autouse=True)
def _no_stored_settings():
    """What one test's page has stored must not reach the next test's server."""
    yield
    for path in Path(_config, "shardstudio").glob("*"):
        if not path.is_dir():
            path.unlink()
        elif path.name not in ("Cache", "Logs"):  # which Windows keeps beside them
            shutil.rmtree(path)


@pytest.fixture(autouse=True)
def _traced_here(request, monkeypatch):
    """Windows cannot fork, and would spawn a worker for each small model."""
    if sys.platform == "win32" and not {"workers", "spawns"} & set(request.keywords):
        from shardstudio.engine.fleet import profiles
        from tests.planning import traced

        monkeypatch.setattr(profiles, "ask_once", traced.answer)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    for name in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _forked_workers(request, monkeypatch):
    """Not on Windows, nor where there is a driver, as CUDA cannot survive a fork."""
    from tests import forking

    can_fork = hasattr(os, "fork") and not shutil.which("nvidia-smi")
    if can_fork and not request.node.get_closest_marker("spawns"):
        forking.fork_all(monkeypatch)


@pytest.fixture
def machine():
    """Eight fresh virtual GPUs in this process."""
    from shardstudio.routing import links
    from shardstudio.runtime import virtual
    from shardstudio.runtime.weights import upload

    links._verdicts.clear()
    upload.staging.cache_clear()
    return virtual.install([2**30] * 8)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of small checkpoints in the real layout."""
    from tests import tiny, tiny_qwen

    root = tiny.save_all(tmp_path_factory.mktemp("models"))
    tiny_qwen.save_all(root)
    return root


@pytest.fixture
def hub():
    """The mock Hub, empty, with an empty cache and no token."""
    from tests.mock_hub import forget_answers

    _hub.reset()
    forget_answers()
    shutil.rmtree(_home, ignore_errors=True)
    yield _hub
    _hub.reset()
    shutil.rmtree(_home, ignore_errors=True)  # its small models have the catalog's names


@pytest.fixture
def nvml(monkeypatch):
    """Makes NVML list cards in this process. It takes the arguments of ``stand_ins``."""
    import pynvml

    from shardstudio.machine import monitor
    from tests.nvml import stand_ins

    def forget():
        monitor.driver_version.cache_clear()
        monitor._handle.cache_clear()

    def install(*arguments, **options):
        for name, stand_in in stand_ins(*arguments, **options).items():
            monkeypatch.setattr(pynvml, name, stand_in)
        forget()

    yield install
    forget()


@pytest.fixture
def in_workers(monkeypatch, tmp_path, pytestconfig):
    """Runs some code first in each Python that is started, and in each worker."""

    from shardstudio.engine.fleet import launching, processes

    # First, or the server would run the code too, and hand it on to every later test's workers.
    if processes._context(True).get_start_method() == "forkserver":
        launching.fork_server().result()

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")

    return install


@pytest.fixture
def engines(tmp_path, models):
    """Makes engines on virtual GPUs, and closes them afterwards."""
    from shardstudio.engine import Engine
    from shardstudio.planning import assumed
    from shardstudio.planning.hardware.cards import NO_NCCL
    from shardstudio.settings import Hardware, Settings

    with contextlib.ExitStack() as stack:

        def make(cards=2, host=None, settings=None, pictures=None, store=None, **hardware):
            options = {"data_dir": tmp_path / "data", "models_dir": models} | (settings or {})
            chosen = Settings(hardware=Hardware(**{"strategy": "stages"} | hardware), **options)
            host = host or assumed([2**28] * cards, "vgpu")
            if sys.platform == "win32":
                host = replace(host, no_collectives=NO_NCCL)
                if hardware.get("strategy") == "tensor":
                    pytest.skip("needs NCCL")
            engine = Engine(chosen, host, pictures=pictures, store=store)
            stack.callback(engine.close)
            return engine

        yield make


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Returns the exit code, output and errors."""
    from shardstudio.cli.main import main

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
