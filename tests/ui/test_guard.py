"""What the guard refuses: strangers at a workstation, foreign paths, and malformed calls."""

import contextlib
import os
import shutil
import socket
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn
from gradio import http_server, routes
from gradio.exceptions import ServerFailedToStartError
from PIL import Image

from shardstudio.engine import OWNER
from shardstudio.settings import ASSETS
from shardstudio_ui.files import Files
from shardstudio_ui.server import access, gradio_patches, guard


@pytest.fixture
def http(studio):
    with httpx.Client(base_url=studio.address, timeout=60) as client:
        yield client


def test_a_workstation_answers_only_its_own_machine(http):
    for headers in (
        {"host": "rebound.example:7860"},
        {"host": "localhost.example"},
        {"host": "127.0.0.1.example"},
        {"host": "example@127.0.0.1"},
        {"host": "192.168.1.5:7860"},
        {"x-forwarded-for": "203.0.113.9"},
        {"x-forwarded-host": "studio.example"},
        {"forwarded": "for=203.0.113.9"},
        {"x-real-ip": "203.0.113.9"},
        {"cf-connecting-ip": "203.0.113.9"},
        {"via": "1.1 proxy"},
        {"cdn-loop": "cloudflare"},
        {"remote-user": "someone"},
        {"sec-fetch-site": "same-origin", "referer": "https://studio.example/"},
    ):
        for route in ("GET /", "GET /config", "GET /studio/picture/a", "POST /gradio_api/upload"):
            answer = http.request(*route.split(), headers=headers)
            assert (answer.status_code, "--public" in answer.text) == (403, True), (headers, route)
    for headers in (
        *({"host": host} for host in ("localhost:9", "LOCALHOST", "[::1]:7860", "a.localhost")),
        {"sec-fetch-site": "same-origin", "referer": "http://localhost:9/?view=api"},
        {"sec-fetch-site": "cross-site", "referer": "https://manual.example/"},  # a link
    ):
        assert http.get("/robots.txt", headers=headers).status_code == 200, headers
    with socket.create_connection((http.base_url.host, http.base_url.port)) as as_nginx:
        as_nginx.sendall(b"GET /config HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert b" 403 " in as_nginx.recv(20)


def test_another_sites_page_cannot_read_from_a_workstation(http):
    for host in ("localhost", "a.localhost", "[::1]", "127.0.0.2"):
        for origin in ("https://other.example", "null"):
            headers = {"host": host, "origin": origin, "sec-fetch-site": "cross-site"}
            assert http.get("/config", headers=headers).status_code == 403, headers
        for origin, site in (
            (f"http://{host}", "same-origin"),
            ("http://localhost:9", "same-site"),
        ):
            headers = {"host": host, "origin": origin, "sec-fetch-site": site}
            assert http.get("/robots.txt", headers=headers).status_code == 200, headers


def test_a_call_of_the_wrong_shape_is_told_why(http):
    gpus = next(d for d in http.get("/config").json()["dependencies"] if d["api_name"] == "gpus")
    joining = {"session_hash": "shapes", "data": [], "fn_index": gpus["id"]}
    for route, body, status, words in (
        ("call/v2/flux_controlnet", {"prompt": "x", "width": 512}, 422, "no argument 'width'"),
        ("call/v2/edit/", {"promt": "x"}, 422, "Did you mean prompt?"),
        ("call/v2/sdxl_inpaint", {"prompt": "x"}, 422, "needs the argument image"),
        ("call/v2/gpus", {"index": 0}, 422, "It takes none"),
        ("call/v2/draw", {}, 404, "Use flux_controlnet, sdxl_inpaint"),
        ("call/v2/queue_action", {}, 404, "no endpoint"),
        ("call/draw", {"data": []}, 404, "no endpoint 'draw'"),
        ("call/job", {"data": ["a", 0, 0]}, 422, "too many. It takes id, skip"),
        ("call/job", {"data": "a"}, 422, "data is wrong"),
        ("call/job", {"id": "a"}, 422, "data is wrong"),
        ("call/job", ["a"], 400, "a JSON object"),
        ("queue/join", joining | {"fn_index": 10**6}, 404, "fn_index 1000000"),
        ("queue/join", joining | {"fn_index": None}, 404, "fn_index None"),
        ("queue/join", joining | {"batched": True}, 422, "cannot be batched"),
        ("cancel", {}, 422, "session_hash is wrong"),
    ):
        answer = http.post(f"/gradio_api/{route}", json=body)
        assert (answer.status_code, words in answer.text) == (status, True), (route, answer.text)
    for text, kind in (
        ('{"data": NaN}', "application/json"),
        ('{"data": ["\\ud800"], "session_hash": "\\ud800"}', "application/json"),
        ('{"data": []}', "text/plain"),
    ):
        answer = http.post("/gradio_api/call/job", content=text, headers={"content-type": kind})
        assert 400 <= answer.status_code < 500, text
    answer = http.post("/gradio_api/upload", data={"files": "a.png"}, files={"other": b""})
    assert (answer.status_code, "files=@a.png" in answer.text) == (400, True)
    assert "event: error" in http.get("/gradio_api/call/job/no-such-call").text

    def planned(**arguments):
        event = http.post("/gradio_api/call/v2/plan", json=arguments).json()["event_id"]
        return http.get(f"/gradio_api/call/v2/plan/{event}").text

    for task in ("inpaint", "edit"):
        assert "takes no ControlNet" in planned(pipeline=task, controlnet="no-such-net")
    assert '"fits": true' in planned(pipeline="inpaint", controlnet="none")


@pytest.fixture
def files():
    with contextlib.closing(Files()) as cache:
        yield cache


def test_gradios_own_files_are_served_but_no_name_that_windows_reads_as_a_drive(http):
    assert http.get("/static/img/logo.svg").status_code == 200
    folder = Path(routes.STATIC_TEMPLATE_LIB, "frontend")
    own = [f"/{p.relative_to(folder).as_posix()}" for p in folder.glob("*/**/*") if p.is_file()]
    assert len(own) > 100 and all(map(guard._PAGES.fullmatch, own))
    for name in ("C:Users/a.txt", "D:../a.txt", r"\\host\share\a"):
        assert not any(guard._PAGES.fullmatch(f"/{at}/{name}") for at in ("static", "assets"))


def test_a_repeated_upload_is_not_written_over_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "move_uploaded_files_to_cache", None)
    gradio_patches.keep_first_upload()
    first, new, *arrived = (tmp_path / name for name in ("first", "new", "a", "b"))
    for file in (first, *arrived):
        file.write_text(file.name)
    routes.move_uploaded_files_to_cache(arrived, [first, new])
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "first": "first",
        "new": "b",
    }


@pytest.mark.links
def test_a_foreign_path_is_refused_without_a_look_at_the_disk(files, monkeypatch):
    own = Path(files.show("one", Image.new("RGB", (1, 1))))
    (link := own.with_name("link.png")).symlink_to(ASSETS / "examples/scene.png")
    assert [files.may_read("one", str(path)) for path in (own, link)] == [True, False]
    foreign = "//host/share/a", r"\\host\share\a", "/etc/hosts", f"{own}/../../../../a", "a.png"
    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "readlink"):
            patch.delattr(os, name)
        answers = {files.may_read(who, path) for who in ("one", OWNER) for path in foreign}
    assert answers == {False}


def test_the_copies_of_a_deleted_picture_go_but_not_another_visitors(files):
    photo, other = ASSETS / "examples/scene.png", ASSETS / "examples/shapes.png"
    uploads = {"mine.png": (photo, ["one"]), "ours.png": (photo, ["one", "two"])}
    for name, (source, visitors) in (uploads | {"other.png": (other, ["one"])}).items():
        for visitor in visitors:
            files.uploaded(visitor, str(shutil.copy(source, files.root / name)))
    files.publish("one", photo)
    files.show("one", Image.new("RGB", (1, 1)))
    files.view_of("one", photo, "webp").touch()
    files.remove_copies("one", [photo])
    left = sorted(path.name for path in files.root.rglob("*") if path.is_file())
    assert left == ["other.png", "ours.png"]
    assert not files.may_read("one", str(files.root / "ours.png"))


def test_a_start_waits_for_a_slow_server_and_not_for_a_dead_one(monkeypatch):
    monkeypatch.setattr(http_server.Server, "run_in_thread", http_server.Server.run_in_thread)
    monkeypatch.setattr(http_server, "time", None)  # no clock may decide
    gradio_patches.start_without_time_limit()
    slow, dead = (http_server.Server(uvicorn.Config(None, log_config=None)) for _ in range(2))
    slow.run = lambda: (threading.Event().wait(0.1), setattr(slow, "started", True))
    dead.run = lambda: None
    slow.run_in_thread()
    assert slow.started
    with pytest.raises(ServerFailedToStartError):
        dead.run_in_thread()


@pytest.mark.parametrize("login", [None, ("team", "word")])
def test_ownership_outlives_a_restart_only_where_no_login_ends_with_it(login):
    before, after = (access.Access(True, login, "key", False, b"secret") for _ in range(2))
    header = before.set_cookie(access.Caller("a" * 32, "owner"))
    cookie = header.partition(";")[0].partition("=")[2]
    assert before.caller(cookie).visitor == OWNER
    assert after.caller(cookie) == access.Caller("a" * 32, None if login else "owner")
