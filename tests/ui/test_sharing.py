"""A shared server on loopback: the API, and what one visitor can reach of another's."""

import contextlib
import functools
import json
import os
import re
import threading
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import ASSETS, sources
from shardstudio_ui import files
from shardstudio_ui.server import access
from tests.jobs import wait_until
from tests.ui.serving import ROOT, Server

pytestmark = pytest.mark.xdist_group("sharing")  # so that they share one server
SHAPES, SCENE, MASK = (
    handle_file(ASSETS / f"examples/{n}.png") for n in ("shapes", "scene", "scene-mask")
)
RELEASED = ROOT / "tests/released/api.json"  # the arguments of release 7800b06
OWNER = {access.OWNER_HEADER: "the-key"}
# The app with a task from outside, and a recorder in place of Gradio's ways to fetch a URL.
RECORDING = """
import os, sys, safehttpx
from gradio import processing_utils
def record(*arguments, **_):
    open(os.environ["FETCHED"], "a").write(repr(arguments))
    raise RuntimeError("recorded")
safehttpx.get = safehttpx.async_validate_url = processing_utils.async_ssrf_protected_get = record
from shardstudio import pipelines
from tests.pipelines.outside.restyle import Restyle
pipelines.register(Restyle())
from shardstudio.cli.main import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """Set up as a Space is: by its environment alone."""
    folder = tmp_path_factory.mktemp("space")
    environment = {
        "SPACE_ID": "someone/studio",
        "GRADIO_SSR_MODE": "true",
        "HF_TOKEN": "hf_secretsecret",
    }
    environment |= {
        "SHARD_DEMO": "1",
        "SHARD_VIRTUAL_GPUS": "2",
        "SHARD_OWNER_KEY": "the-key",
        "SHARD_MAX_UPLOAD": "1MiB",
    }
    with Server(
        folder, launcher=("-c", RECORDING), FETCHED=str(folder / "fetched"), **environment
    ) as server:
        yield server


@pytest.fixture
def visitors(space):
    with contextlib.ExitStack() as stack:

        def arrive(**options):
            client = Client(space.address, verbose=False, **options)
            stack.callback(threading.Thread(target=client.close).start)  # it idles for a second
            return client, stack.enter_context(
                httpx.Client(base_url=space.address, cookies=client.cookies)
            )

        yield arrive


def join(http, name, data, session="s"):
    index = next(
        d["id"] for d in http.get("/config").json()["dependencies"] if d["api_name"] == name
    )
    return http.post(
        "/gradio_api/queue/join", json={"fn_index": index, "data": data, "session_hash": session}
    )


def arguments(client):
    named = client.view_api(print_info=False, return_format="dict")["named_endpoints"]
    return {
        name: {
            p["parameter_name"]: p["parameter_default"]
            if p["parameter_has_default"]
            else "required"
            for p in endpoint["parameters"]
        }
        for name, endpoint in named.items()
    }


def test_released_arguments_keep_their_names_places_and_defaults(visitors):
    released, now = json.loads(RELEASED.read_text()), arguments(visitors()[0])
    released["/sdxl_inpaint"]["emphasis"] = True  # the changelog gives the upgrade step
    assert set(now) == {*released, "/restyle", "/upscale", "/sdxl", "/krea", "/qwen", "/z-image"}
    for name, expected in released.items():
        assert list(now[name].items())[: len(expected)] == list(expected.items())
        assert "required" not in list(now[name].values())[len(expected) :]
    assert list(now["/restyle"].items())[:2] == [("image", "required"), ("amount", 0.5)]


def test_a_list_of_arguments_from_the_release_still_draws(visitors):
    _, http = visitors()
    picture = {"files": ("shapes.png", (ASSETS / "examples/shapes.png").read_bytes())}
    upload = SHAPES | {"path": http.post("/gradio_api/upload", files=picture).json()[0]}
    data = json.loads(RELEASED.read_text())["/flux_controlnet"]
    join(
        http,
        "flux_controlnet",
        [*(data | {"image": upload, "steps": 1, "seed": 7}).values()],
        "old",
    )
    answer = http.get("/gradio_api/queue/data", params={"session_hash": "old"}).text
    assert '"seeds":[7]' in answer.splitlines()[-4]


def test_a_wrong_type_gets_a_message_that_names_the_argument(visitors):
    client, _ = visitors()
    for endpoint, options, words in (
        ("sdxl_inpaint", {"image": SCENE, "mask": MASK, "whole": "false"}, "whole is 'false'"),
        ("sdxl_inpaint", {"image": SCENE, "mask": "mask.png"}, "mask must be an uploaded file"),
        ("edit", {"third_image": [SCENE]}, "third_image must be an uploaded file"),
        ("flux_controlnet", {"prompt": 5}, "prompt is 5"),
        ("flux_controlnet", {"steps": "many"}, "steps is 'many'"),
        ("restyle", {"image": SCENE, "amount": 2}, "amount is 2"),
        ("job", {"id": ""}, "^The id is missing"),
        ("plan", {"assume_link": "pcie4"}, "Give assume_gpus too"),
        ("plan", {"assume_gpus": "2x3090", "assume_link": "usb"}, "'usb' is unknown. Use pcie3"),
        ("plan", {"assume_gpus": 2}, "assume gpus is 2"),
        ("plan", {"assume_gpus": "99999999999999GiB"}, "assume_gpus: .* too much memory"),
        ("plan", {"pipeline": "video"}, "pipeline must be one of flux, inpaint, edit"),
    ):
        with pytest.raises(AppError, match=words):
            client.predict(**options, api_name=f"/{endpoint}")


def test_text_to_image_and_edit_with_their_plans(visitors):
    client, _ = visitors()
    (drawn,), _ = client.predict(prompt="red", steps=1, api_name="/flux_controlnet")
    assert read_record(Path(drawn))["controls"] == []
    (edited,), info = client.predict(image=SHAPES, second_image=SCENE, steps=1, api_name="/edit")
    assert read_record(Path(edited))["model"] == "demo-edit"
    assert "the 2 side by side" in info["notices"][0]
    assert client.predict(pipeline="edit", api_name="/plan")["fits"]
    usual, bare = (client.predict(controlnet=net, api_name="/plan") for net in (None, "none"))
    assert ["controlnet" in json.dumps(plan) for plan in (usual, bare)] == [True, False]


def test_the_released_endpoints(visitors):
    client, _ = visitors()
    job = client.submit(
        image=SHAPES, prompt="red", seed=3, count=2, steps=80, api_name="/flux_controlnet"
    )
    pictures, info = job.result()
    assert [read_record(Path(picture))["seed"] for picture in pictures] == info["seeds"] == [3, 4]
    assert any(re.fullmatch(r"Step \d+ of 80", output[1]["status"]) for output in job.outputs())
    pictures, _ = client.predict(
        image=SCENE, mask=MASK, prompt="red", grow=1, steps=2, api_name="/sdxl_inpaint"
    )
    assert read_record(Path(pictures[0]))["grow"] == 1
    assert client.predict(pipeline="inpaint", assume_gpus="l4x4", api_name="/plan")["fits"]
    gpus = client.predict(api_name="/gpus")
    assert all(gpu["weights_bytes"]["unet"] > 0 for gpu in gpus)
    for gpu in gpus:
        parts = *gpu["weights_bytes"].values(), gpu["working_bytes"], gpu["other_bytes"]
        assert (gpu["used_bytes"], gpu["cached_bytes"] <= gpu["working_bytes"]) == (
            sum(parts),
            True,
        )


def test_a_cancelled_call_leaves_no_picture(visitors, space):
    client, _ = visitors()
    before = len(list(space.data.glob("visitors/*/*.png")))
    job = client.submit(image=SHAPES, steps=150, count=8, api_name="/flux_controlnet")
    wait_until(lambda: any("Step" in output[1]["status"] for output in job.outputs()))
    job.cancel()
    panel = f"{space.address}/studio/live?session_hash=watching"
    wait_until(
        lambda: "1 job" not in httpx.post(panel, json={}, headers=OWNER).raise_for_status().text
    )
    assert len(list(space.data.glob("visitors/*/*.png"))) == before


def test_a_call_that_does_not_wait_gives_a_job_to_follow_and_to_cancel(visitors):
    (client, http), (other, other_http) = visitors(), visitors()
    start = functools.partial(client.predict, wait=False, api_name="/flux_controlnet")
    nothing, short = start(prompt="red", steps=2, count=3, seed=5)
    _, long = start(prompt="blue", steps=150, count=64)
    assert (nothing, short["pictures"], long["state"]) == ([], 3, "waiting")
    for name in ("/job", "/cancel_job"):
        with pytest.raises(AppError, match="no job with that id"):
            other.predict(long["id"], api_name=name)
    assert client.predict(long["id"], api_name="/cancel_job")["state"] == "cancelled"
    wait_until(lambda: client.predict(short["id"], 3, api_name="/job")[1]["state"] == "done")
    assert client.predict(short["id"], api_name="/cancel_job")["state"] == "done"
    files, info = client.predict(short["id"], api_name="/job")
    assert [read_record(Path(file))["seed"] for file in files] == info["seeds"]
    assert sorted(zip(info["numbers"], info["seeds"], strict=True)) == [(0, 5), (1, 6), (2, 7)]
    assert client.predict(short["id"], skip=2, api_name="/job")[1]["seeds"] == info["seeds"][2:]
    assert {job["prompt"] for job in client.predict(api_name="/jobs")} == {"red", "blue"}
    assert other.predict(api_name="/jobs") == []
    with pytest.raises(AppError, match="wait is 'no'"):
        client.predict(wait="no", api_name="/edit")
    for kind in ("picture", "thumbnail"):
        address = f"/studio/{kind}/{Path(files[0]).name}"
        assert [own.get(address).status_code for own in (http, other_http)] == [200, 404]
        assert "content-encoding" not in http.get(address).headers
    assert http.get("/studio/picture/..%2F..%2F.cookie-secret").status_code == 404


def test_the_server_answers_with_more_calls_waiting_than_gradio_has_threads(visitors):
    owner, http = visitors(headers=OWNER)
    http.headers.update(OWNER)
    for number in range(45):
        join(http, "flux_controlnet", [None, "red", *[None] * 15, 150], f"waiting-{number}")

    def waiting():
        jobs = owner.submit(api_name="/jobs").result(60)
        return [job["id"] for job in jobs if job["state"] in ("waiting", "running")]

    wait_until(lambda: len(waiting()) >= 42)
    while ids := waiting():
        for job_id in reversed(ids):
            owner.predict(job_id, api_name="/cancel_job")


def test_files_and_streams_belong_to_one_visitor(visitors):
    (first, own), (second, other) = visitors(download_files=False), visitors()
    result = first.predict(image=SHAPES, steps=1, api_name="/flux_controlnet")[0][0]["path"]
    upload = own.post("/gradio_api/upload", files={"files": ("mine.png", b"private")}).json()[0]
    for path in (result, upload):
        assert own.get(f"/gradio_api/file={path}").status_code == 200
        assert other.get(f"/gradio_api/file={path}").status_code == 403
        assert other.get(f"/gradio_api/file={path}", headers=OWNER).status_code == 200
        assert (
            join(
                other, "flux_controlnet", [{"path": path, "meta": {"_type": "gradio.FileData"}}]
            ).status_code
            == 403
        )
    assert (
        other.get("/gradio_api/queue/data", params={"session_hash": first.session_hash}).status_code
        == 403
    )
    live = f"/studio/live?session_hash={first.session_hash}"
    assert [http.post(live, json={}).status_code for http in (own, other)] == [200, 403]
    cancel = {"session_hash": first.session_hash, "fn_index": 0, "event_id": "x"}
    assert other.post("/gradio_api/cancel", json=cancel).status_code == 403
    signature = second.cookies[access.COOKIE].partition(".")[2]
    for name in (first.cookies[access.COOKIE].partition(".")[0], "owner"):
        forged = {"cookie": f"{access.COOKIE}={name}.{signature}"}
        assert other.get(f"/gradio_api/file={result}", headers=forged).status_code == 403


def test_a_forms_pictures_belong_to_one_visitor(visitors):
    def call(http, name, **body):
        return json.loads(http.post(f"/studio/{name}", json=body).raise_for_status().text)

    (_, own), (_, other) = visitors(), visitors()
    data = (ASSETS / "examples/house-mask.png").read_bytes()
    (path,) = own.post("/gradio_api/upload", files={"files": ("mine.png", data)}).json()
    picture = call(own, "keep", path=path, role="image")["result"]
    assert (picture["name"], picture["width"]) == ("mine.png", 1024)
    for kind in ("input", "input-screen", "input-full"):
        address = f"/studio/{kind}/{picture['digest']}"
        assert (own.get(address).status_code, other.get(address).status_code) == (200, 404)
    for foreign in (path, str(ASSETS / "examples/house.png")):
        assert "not a file of yours" in call(other, "keep", path=foreign, role="image")["error"]
    assert "no longer stored" in call(other, "select", picture=picture, point=[1, 1])["error"]
    assert own.post("/studio/select", json={"picture": picture, "point": "a"}).status_code == 400
    assert own.post("/studio/keep", content=b" " * 2**15).status_code == 413


def test_a_visitor_cannot_name_models_or_unload_but_the_owner_can(visitors, space):
    client, http = visitors()
    for model in (str(ASSETS / "demo/flux"), "someone/flux"):
        with pytest.raises(AppError, match="not offered here"):
            client.predict(image=SHAPES, model=model, api_name="/flux_controlnet")
        with pytest.raises(AppError, match="not offered here"):
            client.predict(model=model, api_name="/plan")

    def unload(http, session):
        join(http, "unload", [], session)
        return http.get("/gradio_api/queue/data", params={"session_hash": session}).text

    assert "Only the owner" in unload(http, "visitor")
    cookie = http.get("/?owner=the-key").headers["set-cookie"]
    assert "HttpOnly" in cookie
    with httpx.Client(
        base_url=space.address, headers={"cookie": cookie.partition(";")[0]}
    ) as owner:
        assert '"success":true' in unload(owner, "owner")


def test_a_wrong_owner_key_is_refused_in_the_address_and_in_a_header(visitors):
    _, http = visitors()
    for answer in (http.get("/?owner=wrong"), http.get("/", headers={access.OWNER_HEADER: "x"})):
        assert (answer.status_code, "That owner key is wrong" in answer.text) == (403, True)
        assert "set-cookie" not in answer.headers


def test_an_owners_cookie_holds_for_one_browser_and_one_key():
    rules = access.Access(True, None, "the-key", False, b"secret")
    owner, other = access.Caller("a" * 32, "owner"), access.Caller("b" * 32)
    owners, others = (re.search("=(.*?);", rules.set_cookie(c))[1] for c in (owner, other))
    assert rules.caller(owners) == owner
    assert rules.caller(f"{others}.{owners.rpartition('.')[2]}") == other
    assert replace(rules, owner_key="new").caller(owners) == access.Caller("a" * 32)


@pytest.mark.parametrize("route", ["gradio_api/queue/join", "gradio_api/upload", "studio/any"])
def test_another_sites_page_cannot_post(visitors, route):
    _, http = visitors()
    for sign in ({"sec-fetch-site": "cross-site"}, {"origin": "http://localhost:1"}):
        answer = http.post(route, json={}, headers=sign)
        assert (answer.status_code, "Another site's page" in answer.text) == (403, True)
        assert http.post(route, json={}, headers=sign | OWNER).status_code != 403
    assert http.post(route, json={}, headers={"sec-fetch-site": "same-origin"}).status_code != 403


def test_another_sites_page_cannot_replace_a_visitors_cookie(visitors):
    _, http = visitors()
    for route in ("config", "logout"):
        answer = http.get(route, headers={"sec-fetch-site": "cross-site"})
        assert "set-cookie" not in answer.headers


def test_urls_are_never_fetched_and_side_doors_are_closed(visitors, space, hub):
    _, http = visitors()
    url = f"{hub.address}/picture.png"
    assert join(http, "flux_controlnet", [handle_file(url)]).status_code == 403
    assert (
        http.post("/gradio_api/call/sdxl_inpaint", json={"data": [handle_file(url)]}).status_code
        == 403
    )
    assert http.get(f"/gradio_api/file={url}").status_code == 403
    for route in (
        f"/gradio_api/proxy={url}",
        "/monitoring",
        "/monitoring/summary",
        "/gradio_api/runs",
        "/gradio_api/deep_link?session_hash=s",
    ):
        assert http.get(route).status_code == 404
    for route in ("run/gpus", "api/gpus", "component_server"):
        assert http.post(f"/gradio_api/{route}", json={"data": []}).status_code == 404
    assert not (space.data.parent / "fetched").exists()


def test_limits_and_errors_reach_the_caller_as_text_without_paths(visitors, space, tmp_path):
    client, http = visitors()
    (tmp_path / "notes.png").write_text("not a picture")
    for options, words in (
        (
            {"image": handle_file(tmp_path / "notes.png")},
            "^The picture 'notes.png' is not a picture",
        ),
        ({"image": SHAPES, "prompt": "x" * 5000}, "A prompt has 5000 characters"),
        ({"image": SHAPES, "size": "<b>big</b>"}, "&lt;b&gt;big"),
    ):
        with pytest.raises(AppError, match=words):
            client.predict(**options, api_name="/flux_controlnet")
    assert (
        http.post("/gradio_api/upload", files={"files": ("big.png", bytes(2**20 + 99))}).status_code
        == 413
    )
    config = json.dumps(http.get("/config").json())
    assert [
        secret
        for secret in ("hf_secret", "the-key", str(ROOT), str(space.data))
        if secret in config
    ] == []
    assert "Apache-2.0" in config


@pytest.mark.parametrize(
    ("flags", "environment", "shared", "login"),
    [
        ({}, {}, False, None),
        ({"share": "1"}, {}, True, "guest"),
        ({"host": "0.0.0.0"}, {}, True, "guest"),
        ({"share": "1"}, {"SHARD_AUTH": "team:a:b"}, True, "team"),
        ({"share": "1", "public": "1"}, {}, True, None),
        ({}, {"SPACE_ID": "a/b"}, True, None),
        ({}, {"SPACE_ID": "a/b", "SHARD_AUTH": "team:x"}, True, "team"),
    ],
)
def test_who_needs_a_password(tmp_path, flags, environment, shared, login):
    chosen = sources.load(flags | {"data_dir": str(tmp_path)}, environment)
    rules, printed = access.decide(chosen)
    assert (rules.shared, rules.login and rules.login[0]) == (shared, login)
    assert any(rules.login and rules.login[1] in line for line in printed) == (login == "guest")
    caller = access.Caller("a" * 32, None if shared else "owner")
    cookie = rules.set_cookie(caller).partition(";")[0].partition("=")[2]
    assert access.decide(chosen)[0].caller(cookie) == caller  # after a restart too


@pytest.mark.slow
@pytest.mark.parametrize("stop", [Server.interrupt, Server.terminate, Server.kill])
def test_a_login_is_enforced_and_no_worker_outlives_the_server(tmp_path, stop):
    environment = {"SPACE_ID": "a/b", "TMPDIR": str(tmp_path.parent)}
    flags = "--auth", "team:word", "--demo", "--virtual-gpus", "2"
    with Server(tmp_path, *flags, **environment) as server:
        for route in ("config", "studio/picture/a.png"):
            assert httpx.get(f"{server.address}/{route}").status_code == 401
        with contextlib.closing(
            Client(server.address, auth=("team", "word"), verbose=False)
        ) as client:
            job = client.submit(image=SHAPES, steps=150, api_name="/flux_controlnet")
            wait_until(lambda: any("Step" in output[1]["status"] for output in job.outputs()))
            mapped = psutil.Process(server.process.pid).memory_maps()
            assert not any("torch_cpu" in each.path for each in mapped)
            stop(server)


@pytest.mark.slow
def test_a_killed_server_goes_on_and_makes_each_picture_once(tmp_path):
    flags, environment = ("--demo", "--virtual-gpus", "2"), {"TMPDIR": str(tmp_path)}
    with Server(tmp_path, *flags, **environment) as server:
        with contextlib.closing(Client(server.address, verbose=False)) as client:
            for seed in (0, 100):
                options = {"seed": seed, "count": 8, "steps": 4, "wait": False}
                client.predict(image=SHAPES, **options, api_name="/flux_controlnet")
        wait_until(lambda: len(server.pictures()) >= 3, 120)
        server.kill()
    assert len(server.pictures()) < 16
    with Server(tmp_path, *flags, **environment) as server:
        assert "Jobs from the last run go on" in server.log.read_text()
        with contextlib.closing(Client(server.address, verbose=False)) as client:
            jobs = functools.partial(client.predict, api_name="/jobs")
            wait_until(lambda: {job["state"] for job in jobs()} == {"done"}, 120)
    seeds = sorted(read_record(path)["seed"] for path in server.pictures())
    assert seeds == [*range(8), *range(100, 108)]
    assert [path.name for path in server.data.glob(".*")] == [".store"]


def test_old_files_are_swept(monkeypatch):
    with contextlib.closing(files.Files()) as cache:
        path = Path(cache.publish("someone", ASSETS / "examples/scene.png"))
        cache.sweep()
        assert path.exists()
        monkeypatch.setattr(files, "_KEPT_SECONDS", -1)
        cache.sweep()
        assert not path.exists()
    assert not cache.root.exists()


def test_a_sweep_spares_the_folder_that_is_being_written_to():
    class SweptMeanwhile:
        def save(self, path, **_):
            cache.sweep()
            path.write_bytes(b"new")

    with contextlib.closing(files.Files()) as cache:
        old = Path(cache.publish("someone", ASSETS / "examples/scene.png"))
        os.utime(old, (0, 0))
        assert Path(cache.show("someone", SweptMeanwhile())).read_bytes() == b"new"
        assert not old.exists()


def test_a_sweep_spares_an_old_picture_that_was_just_handed_out_again():
    with contextlib.closing(files.Files()) as cache:
        os.utime(cache.publish("someone", ASSETS / "examples/scene.png"), (0, 0))
        path = Path(cache.publish("someone", ASSETS / "examples/scene.png"))
        cache.sweep()
        assert path.read_bytes() == (ASSETS / "examples/scene.png").read_bytes()
