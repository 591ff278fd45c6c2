"""The index follows the folder of PNGs, which is the truth."""

import contextlib
import shutil
import time

import pytest
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.imaging.io.writing import write_png
from shardstudio.store import OWNER, Store
from shardstudio.store.history import Query
from tests.released.test_release import HERE as RELEASED


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store.open(tmp_path)) as opened:
        yield opened


def add(folder, number, prompt="a cat", task="flux", model="flux-dev"):
    record = {"pipeline": task, "prompt": prompt, "model": model, "loras": []}
    record |= {"steps": 1, "guidance": 1, "seed": 0, "size": (8, 8)}
    return write_png(Image.new("RGB", (8, 8)), folder / f"20260101-0000{number:02d}-x.png", record)


def names(history, query=None, start=None, count=99, visitor=OWNER):
    history.read_folder(visitor)
    return [
        picture.name for picture in history.page(visitor, query or Query(), start, count).pictures
    ]


def test_a_folder_of_the_first_release_opens_whole_with_the_dates_in_its_names(tmp_path, store):
    (theirs := tmp_path / "visitors" / ("a" * 32)).mkdir(parents=True)
    shutil.copyfile(RELEASED / "inpaint.png", tmp_path / "20261225-071500-inpaint-000-5.png")
    shutil.copyfile(RELEASED / "flux.png", tmp_path / "20261224-230000-flux-000-3.png")
    shutil.copyfile(RELEASED / "two-controls.png", theirs / "20261225-080000-flux-000-4.png")
    Image.new("RGB", (4, 4)).save(tmp_path / "20261223-120000-control-0.png")  # with no settings
    store.history.read_folder(OWNER)
    listed = store.history.page(OWNER, Query(), None, 9).pictures
    assert [(p.task, p.model, time.localtime(p.made)[2:4]) for p in listed] == [
        ("inpaint", "demo-inpaint", (25, 7)),
        ("flux", "demo-flux", (24, 23)),
        (None, None, (23, 12)),
    ]
    assert names(store.history, visitor="a" * 32) == ["20261225-080000-flux-000-4.png"]


def test_files_that_come_go_change_or_are_damaged_are_noticed(tmp_path, store):
    first, second, third = (add(tmp_path, number) for number in range(3))
    assert names(store.history) == [third.name, second.name, first.name]
    first.unlink()
    second.write_bytes(second.read_bytes()[:200])
    (tmp_path / "empty.png").touch()
    (tmp_path / "folder.png").mkdir()
    add(tmp_path / "other", 2, "a dog").replace(third)
    assert names(store.history) == names(store.history, Query("dog")) == [third.name]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        (Query("CAFE chaud"), [0]),
        (Query("cat"), [2, 1]),
        (Query("100%"), [2]),
        (Query("%"), [2]),
        (Query("' OR 1 --"), []),
        (Query("猫"), [3]),
        (Query("cat", task="edit"), [2]),
        (Query(model="mine"), [3]),
        (Query("000001"), [1]),
    ],
)
def test_search_and_filters(tmp_path, store, query, found):
    paths = [
        add(tmp_path, 0, "un café très chaud"),
        add(tmp_path, 1, "a Cat"),
        add(tmp_path, 2, "100% cat", task="edit"),
        add(tmp_path, 3, "黒い猫", model="mine"),
    ]
    assert names(store.history, query) == [paths[number].name for number in found]
    assert store.history.models(OWNER) == ["flux-dev", "mine"]


def test_a_later_page_stays_put_while_pictures_arrive(tmp_path, store):
    history, paths = store.history, [add(tmp_path, number) for number in range(7)]
    history.read_folder(OWNER)
    start = history.find(OWNER, paths[2].name).key
    add(tmp_path, 7)
    assert names(history, start=start, count=2) == [paths[2].name, paths[1].name]
    assert history.page(OWNER, Query(), start, 2)[1:] == (5, 8)
    assert history.newer_start(OWNER, Query(), start, 2)[1] == paths[4].name
    assert history.newer_start(OWNER, Query(), start, 5) is None


def test_a_visitor_stars_and_deletes_only_their_own(tmp_path, store):
    history, path = store.history, add(tmp_path, 0)
    history.read_folder(OWNER)
    for name in (path.name, f"../../{path.name}"):
        with pytest.raises(BadInput, match="no longer in History"):
            history.delete("visitor", name)
    history.star(OWNER, path.name, True)
    assert names(history, Query(starred=True)) == [path.name]
    history.delete(OWNER, path.name)
    assert (path.exists(), names(history)) == (False, [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"not a database" * 99,
        lambda b: b[:5000],
        lambda b: b[:60] + b"\x7f" + b[61:],  # in its version
        lambda b: b[:47] + b"\x7f" + b[48:],  # in that of SQLite's own format
        lambda b: b.replace(b"CREATE TABLE jobs", b"CREATE \xff\xfeBLE jobs"),
        lambda b: b.replace(b"notices TEXT", b"noticez TEXT"),
        lambda b: b[:4096] + bytes(len(b) - 4096),
    ],
)
def test_a_damaged_database_is_set_aside_and_history_keeps_its_stars(tmp_path, damage):
    starred, other = add(tmp_path, 0), add(tmp_path, 1)
    with contextlib.closing(Store.open(tmp_path)) as store:
        store.history.read_folder(OWNER)
        store.history.star(OWNER, starred.name, True)
    database = tmp_path / ".store/store.db"
    database.write_bytes(damaged := damage(database.read_bytes()))
    with contextlib.closing(Store.open(tmp_path)) as store:
        [aside] = database.parent.glob("store-damaged-*.db")
        assert (aside.read_bytes(), store.lasting) == (damaged, True)
        assert aside.name in store.notices[0]
        assert names(store.history) == [other.name, starred.name]
        assert names(store.history, Query(starred=True)) == [starred.name]
