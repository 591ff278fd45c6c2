import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, pathlib, sys, warnings
from shardstudio.worker import logs
from shardstudio.worker.main import failure_of
logs.start(pathlib.Path(sys.argv[1]))
from huggingface_hub.utils import logging
logs.take_over_libraries()
logging.get_logger("huggingface_hub.x").warning("a library's advice \\x1b[2J hf_secretsecret")
logging.get_logger("huggingface_hub.x").warning(
    "The following part of your input was truncated because CLIP can only handle sequences up to"
    " 77 tokens: ['a long prompt: its secret end']"
)
warnings.warn("a deprecation", FutureWarning)
os.write(1, b"NCCL WARN something")
try:
    1 / 0
except Exception as error:
    failure_of(error, [])
"""
WORDS = ("a library's advice", "a deprecation", "NCCL WARN", "Traceback", "ZeroDivisionError")


def run(log):
    command, root = [sys.executable, "-c", SCRIPT, log], Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)


def test_the_log_gets_tracebacks_and_warnings_but_no_token_or_prompt_and_stays_small(tmp_path):
    (log := tmp_path / "workers.log").write_bytes(b"x" * 6 * 2**20)
    done, text = run(log), log.read_text()
    assert (done.stdout, done.stderr) == ("", "")
    assert [word for word in WORDS if word not in text] == []
    assert ("secret" in text, "\x1b" in text, len(text) < 2000) == (False, False, True)
    assert (tmp_path / "workers.old.log").stat().st_size == 6 * 2**20


def test_without_a_place_for_the_log_nothing_is_lost(tmp_path):
    (tmp_path / "file").touch()
    done = run(tmp_path / "file/workers.log")
    assert (done.stdout, [word for word in WORDS if word not in done.stderr]) == ("", [])
