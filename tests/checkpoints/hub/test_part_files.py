"""Of the part files in the shared Hub cache, ours go and all others stay."""

import os
import threading

import pytest
from huggingface_hub import constants

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.hub import hub_cache
from shardstudio.checkpoints.hub.download import download, remove_abandoned_parts
from shardstudio.checkpoints.hub.sources import hub_files
from shardstudio.engine.fleet.processes import Abandoned, ask_once
from shardstudio.protocol import Fetch
from shardstudio.settings import cache_dir

REPO, FILE = "someone/model", "a.safetensors"


@pytest.fixture
def part(hub):
    hub.repos[REPO] = {FILE: b"a" * 1000}
    return Part("", source=hub_files(REPO, [FILE]), files=(FILE,))


def part_files_left():
    return set(hub_cache.repo_folder(REPO).glob("blobs/*.incomplete"))


def test_a_download_that_is_ended_takes_its_own_part_file_away(hub, part):
    theirs = hub_cache.repo_folder(REPO) / "blobs" / "0123.abcd.incomplete"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(b"paused for a week")
    os.utime(theirs, (0, 0))
    hub.stalled[FILE] = go_on = threading.Event()

    def has_begun():
        notes = [note.read_text() for note in (cache_dir() / "downloads").glob("*.txt")]
        return any(str(ours) in notes for ours in part_files_left() - {theirs})

    with pytest.raises(Abandoned):
        ask_once(Fetch((part,)), 60, abandon=has_begun, virtual=True)
    assert part_files_left() == {theirs}
    go_on.set()
    download([part], lambda *_: None)
    assert part_files_left() == {theirs}
    assert not list((cache_dir() / "downloads").iterdir())


def test_a_download_that_goes_on_keeps_its_part_file(part, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    seen = []

    def report(done, total):
        if 0 < done < total:
            remove_abandoned_parts()
            seen.append(len(part_files_left()))

    download([part], report)
    assert seen == [1] * 9
    assert part.source.path(FILE).read_bytes() == b"a" * 1000
