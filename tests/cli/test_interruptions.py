"""Ctrl-C and closed pipes, on the real command in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

DEMO = ("--demo", "--virtual-gpus", "2")
PLAN = ("plan", "flux", "--assume-gpus", "24GiB")
# Holds the first process that imports the module there for good, so no test depends on timing.
STALL = """
import pathlib, sys, time

class Stall:
    def find_spec(self, name, *_):
        if name == {module!r} and {process!r} in " ".join(sys.orig_argv):
            pathlib.Path({mark!r}).touch()
            time.sleep(3600)

sys.meta_path.insert(0, Stall())
"""


@pytest.fixture
def command(tmp_path, pytestconfig):
    """Starts it in a process group of its own, as a shell would."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        line = [sys.executable, pytestconfig.rootpath / "app.py", *arguments]
        started.append(
            psutil.Popen(line, cwd=tmp_path, text=True, start_new_session=True, **options)
        )
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def stalled(command, in_workers, tmp_path):
    def start(arguments, process, module):
        mark = tmp_path / "stalled"
        in_workers(STALL.format(module=module, process=process, mark=str(mark)))
        running = command(*arguments)
        while not mark.exists():
            assert running.poll() is None, running.stderr.read()
            time.sleep(0.02)
        return running

    return start


def complaints(errors):
    return [line for line in errors.splitlines() if not line.startswith(("Planning", "Starting"))]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
@pytest.mark.parametrize(
    ("arguments", "process", "module"),
    [
        (PLAN, "app.py", "pydantic"),
        (("generate", "flux", *DEMO), "forkserver", "diffusers"),
        (("generate", "flux"), "spawn_main", "shardstudio.protocol"),
        (("serve",), "spawn_main", "shardstudio.protocol"),
    ],
    ids=["own imports", "fork server", "spawned worker", "page"],
)
def test_a_stop_during_start_up_is_quiet_and_ends_every_process(
    stalled, arguments, process, module, number
):
    running = stalled(arguments, process, module)
    os.killpg(running.pid, number)
    _, errors = running.communicate()  # returns once no process holds the pipes
    assert (running.returncode, complaints(errors)) == (130, [])


@pytest.mark.slow
def test_a_fork_server_that_is_killed_gives_one_message(stalled):
    running = stalled(("generate", "flux", *DEMO), "forkserver", "diffusers")
    [server] = [child for child in running.children() if "forkserver" in child.cmdline()[-1]]
    server.kill()
    _, errors = running.communicate()
    [message] = complaints(errors)
    assert (running.returncode, "A worker process could not start" in message) == (1, True)


@contextlib.contextmanager
def pipe_without_a_reader():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as file:
        yield file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "codes"),
    [
        (("generate", "flux", *DEMO, "--steps", "2"), {141}),
        (PLAN, {0, 141}),  # its text may wait in a buffer until the work is done
        # An older argparse passes the error on.
        (("--help",), {0} if sys.version_info >= (3, 11, 4) else {0, 141}),
    ],
    ids=["generate", "plan", "help"],
)
def test_output_that_nobody_reads_ends_quietly(command, arguments, codes):
    with pipe_without_a_reader() as closed:
        running = command(*arguments, stdout=closed)
    _, errors = running.communicate()
    assert running.returncode in codes
    assert "Error" not in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code"), [(("generate", "flux", *DEMO), 141), ((*PLAN, "--gpus", "x"), 2)]
)
def test_the_exit_code_tells_when_nobody_reads_the_errors(command, arguments, code):
    with pipe_without_a_reader() as closed:
        running = command(*arguments, stderr=closed)
    assert (running.communicate()[0], running.returncode) == ("", code)


def test_pictures_are_made_with_the_standard_streams_closed(command, tmp_path):
    arguments = ("generate", "flux", *DEMO, "--steps", "2", "--out", tmp_path)
    running = command(*arguments, preexec_fn=lambda: os.closerange(0, 3))
    assert (running.wait(), len(list(tmp_path.glob("*.png")))) == (0, 1)
