"""What is deleted while someone reads it goes at the next pruning."""

import contextlib
import shutil
from pathlib import Path

import pytest

from shardstudio.settings import ASSETS
from shardstudio.store import OWNER
from shardstudio.store.history import Thumbnails
from shardstudio.store.inputs import Inputs
from shardstudio_ui.files import Files

pytestmark = pytest.mark.windows
SCENE, SHAPES = ASSETS / "examples/scene.png", ASSETS / "examples/shapes.png"


def test_an_input_goes_unless_it_is_sent_again(tmp_path):
    inputs = Inputs(tmp_path)
    copies = [inputs.take(OWNER, file) for file in (SCENE, SHAPES)]
    inputs.release(copies)
    for copy in copies:
        with copy.open("rb"):
            inputs.remove(OWNER, copy.parent.name)
        assert copy.exists()
    inputs.release([inputs.take(OWNER, SHAPES)])
    inputs.prune(OWNER, 0)
    assert [copy.exists() for copy in copies] == [False, True]


def test_a_thumbnail(tmp_path):
    thumbnails = Thumbnails(tmp_path)
    thumbnails.keep(SCENE, b"small")
    (file,) = tmp_path.iterdir()
    with file.open("rb"):
        thumbnails.remove(SCENE)
    assert file.exists()
    thumbnails.prune()
    assert not file.exists()


def test_an_upload_and_a_pages_copy():
    with contextlib.closing(Files()) as files:
        upload = shutil.copyfile(SCENE, files.root / "upload.png")
        files.uploaded("visitor", str(upload))
        with upload.open("rb"), Path(files.publish("visitor", SCENE)).open("rb"):
            files.remove_copies("visitor", [SCENE])
        assert len(list(files.root.rglob("*.png"))) == 2
        files.sweep()
        assert list(files.root.rglob("*.png")) == []
