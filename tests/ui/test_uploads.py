"""The temporary folder: each visitor's share of it, and what is said when it is full."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from shardstudio.engine import OWNER
from shardstudio.errors import BadInput, StudioError
from shardstudio.settings import ASSETS
from shardstudio.units import MIB
from shardstudio_ui import files as module
from shardstudio_ui.files import Files, Uploads


@pytest.fixture
def files():
    with contextlib.closing(Files()) as cache:
        yield cache


@pytest.fixture
def send(files):
    uploads = Uploads(files, 3 * MIB, is_new=lambda visitor: visitor.startswith("new"))

    def upload(visitor, name, size=MIB):
        with uploads.receiving(visitor, size):
            (path := files.root / name).write_bytes(bytes(size))
            uploads.received(visitor, str(path))
        return path

    return upload


def test_a_visitor_is_held_to_a_quota_and_the_owner_is_not(send):
    for name in "aab":  # the same file counts once
        send("one", name)
    send("one", "c")
    with pytest.raises(BadInput, match=r"Your uploads are at their limit of 3\.0 MiB"):
        send("one", "d")
    with pytest.raises(BadInput, match=r"limited to 3\.0 MiB at once"):
        send("two", "d", 4 * MIB)
    assert send("two", "d").exists()
    assert send(OWNER, "e", 4 * MIB).exists()


def test_dropping_the_cookie_gives_no_new_quota(send):
    for number in range(6):
        send(f"new-{number}", str(number))
    with pytest.raises(BadInput, match="New visitors' uploads are at their limit"):
        send("new-6", "6")
    assert send("known", "7").exists()


def test_old_uploads_make_room_unless_someone_else_has_them(send, files, monkeypatch):
    first, shared, third = (send("one", name) for name in "abc")
    send("two", "b")
    monkeypatch.setattr(module, "SPARED_SECONDS", 0)
    send("one", "d", 2 * MIB)
    assert [path.exists() for path in (first, shared, third)] == [False, True, True]
    assert [files.may_read(visitor, str(shared)) for visitor in ("one", "two")] == [False, True]


def test_a_full_folder_is_named(send, files, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(shutil, "copyfile", full)
    monkeypatch.setattr(Image.Image, "save", full)
    for write in (
        lambda: send(OWNER, "a"),
        lambda: files.publish("one", ASSETS / "examples/scene.png"),
        lambda: files.show("one", Image.new("RGB", (1, 1))),
    ):
        with pytest.raises(StudioError, match=r"temporary folder: No space left.* Free some space"):
            write()
    assert not list(files.root.rglob("*.png"))


def test_two_files_of_one_name_are_handed_out_apart(files, tmp_path):
    for content in (b"first", b"second"):
        (tmp_path / "a.png").write_bytes(content)
        assert Path(files.publish("one", tmp_path / "a.png")).read_bytes() == content
