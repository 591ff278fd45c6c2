"""OpenAI's routes on a shared server with a login: keys, limits, and whose pictures are whose."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest

from benchmarks.visitor import Visitor
from shardstudio.engine import OWNER
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.settings import Settings
from shardstudio_ui.openai_api import batches
from shardstudio_ui.openai_api.errors import Refusal
from shardstudio_ui.server import access
from tests.jobs import wait_until
from tests.ui.serving import Server
from tests.ui.test_openai_api import QUICK, SCENE, refusal

pytestmark = [pytest.mark.xdist_group("openai"), pytest.mark.workers]
GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "tmp").mkdir()
    flags = "--public --auth team:word --owner-key own --api-keys ann,bob,cyd --demo"
    flags += " --offer demo-flux,demo-edit --virtual-gpus 2"
    flags += " --max-queue 4 --max-visitor-queue 1 --max-upload 3MiB"
    flags += " --max-visitor-uploads 1MiB --max-visitor-results 400KiB"
    with Server(folder, *flags.split(), TMPDIR=str(folder / "tmp")) as server:
        yield server


@pytest.fixture
def clients(server):
    with contextlib.ExitStack() as stack:
        make = functools.partial(openai.OpenAI, base_url=f"{server.address}/v1", max_retries=0)
        yield lambda key: stack.enter_context(make(api_key=key))


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.address, timeout=120) as client:
        yield client


@pytest.fixture
def pages(server):
    """Makes logged-in browsers, each of which may have given a key."""
    with contextlib.ExitStack() as stack:

        def make(key=None):
            page = Visitor(server.address, ("team", "word"))
            stack.callback(page.http.close)
            if key:
                page.use_key(key)
            return page

        yield make


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def prompts(page):
    return {job["prompt"]: job for job in page.call("jobs")[0]}


def test_only_a_key_lets_a_program_in(clients, http, pages):
    with pytest.raises(openai.AuthenticationError) as caught:
        clients("team:word").images.generate(prompt="red")
    assert caught.value.code == "invalid_api_key"
    owners_browser = pages("own").http
    del owners_browser.headers["authorization"]
    for route in (f"POST {GENERATIONS}", f"POST {EDITS}", "GET /v1/models", "POST /v1/unload"):
        for headers in ({}, bearer("an"), {"authorization": "Basic ann"}):
            answer = owners_browser.request(*route.split(), headers=headers)
            assert (refusal(answer)[0], answer.headers["www-authenticate"]) == (401, "Bearer")
    on_a_private_space = bearer("hf_token") | {access.OWNER_HEADER: "own"}
    assert http.get("/v1/models", headers=on_a_private_space).status_code == 200
    health = http.get("/health")
    assert (health.json(), dict(health.cookies)) == ({"status": "ok"}, {})
    assert http.head("/health").status_code == 200


def test_a_key_is_one_visitor_with_the_offered_models_and_its_own_history(clients, http, pages):
    ann = clients("ann")
    assert [model.id for model in ann.models.list()] == ["demo-flux", "demo-edit"]
    assert "demo-inpaint" in [model.id for model in clients("own").models.list()]
    with pytest.raises(openai.BadRequestError, match="Choose from demo-flux"):
        ann.images.generate(model="demo-inpaint", prompt="red")
    assert refusal(http.post("/v1/unload", headers=bearer("ann")))[0] == 403
    for key in ("ann", "bob", "own"):
        sent = {"prompt": f"of {key}", "response_format": "url"} | QUICK
        proxied = {"x-forwarded-host": "studio.example", "x-forwarded-proto": "https"}
        [picture] = http.post(GENERATIONS, json=sent, headers=bearer(key) | proxied).json()["data"]
        path = picture["url"].removeprefix("https://studio.example")
        assert f"of {key}".encode() in httpx.get(f"{http.base_url}{path}").content
    for key in ("ann", "bob", "own"):
        assert [prompt for prompt in prompts(pages(key)) if "of " in prompt] == [f"of {key}"]
    assert prompts(pages()) == {}


def test_a_link_or_another_site_cannot_give_a_browser_a_key(pages):
    page = pages()
    before = page.http.cookies[access.COOKIE]
    assert "Give an API key" in page.http.get("/?key=ann").text
    assert page.http.get("/?owner=ann").status_code == 403
    assert page.http.post("/?key", data={"key": "an"}).status_code == 403
    foreign = {"origin": "https://other.example"}
    assert page.http.post("/?key", data={"key": "ann"}, headers=foreign).status_code == 403
    assert page.http.cookies[access.COOKIE] == before


def test_a_full_queue_says_when_to_return_and_a_cancelled_job_is_not_sent_again(
    clients, pages, server
):
    owner, ann = pages("own"), pages("ann")
    owner.call("queue_action", event={"action": "pause"})
    try:
        with ThreadPoolExecutor(1) as pool:
            retrying = clients("ann").with_options(max_retries=2)
            waiting = pool.submit(retrying.images.edit, image=SCENE, prompt="waits")
            job = wait_until(lambda: prompts(ann).get("waits"))
            try:
                for ask in (
                    lambda: clients("ann").images.generate(prompt="red"),
                    lambda: clients("ann").images.edit(image=SCENE, prompt="red"),
                ):
                    with pytest.raises(openai.RateLimitError, match="1 job waiting") as caught:
                        ask()
                    headers = caught.value.response.headers
                    assert 1 <= int(headers["retry-after"]) <= 60
                    assert "x-should-retry" not in headers
                assert list(server.data.parent.glob(f"tmp/*/*/0/{SCENE.name}"))
            finally:
                ann.call("cancel_job", id=job["id"])
            with pytest.raises(openai.ConflictError, match="cancelled"):
                waiting.result(60)
    finally:
        owner.call("queue_action", event={"action": "resume"})
    assert [job["prompt"] for job in ann.call("jobs")[0]].count("waits") == 1
    assert not list(server.data.parent.glob(f"tmp/*/*/0/{SCENE.name}"))


def test_a_full_quota_is_not_worth_another_try(clients):
    with pytest.raises(openai.RateLimitError, match="--max-visitor-results") as caught:
        clients("bob").images.generate(prompt="red", n=64)
    assert caught.value.code == "insufficient_quota"
    assert caught.value.response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("states_length", [True, False])
def test_bodies_count_against_the_upload_limits(http, states_length):
    for key, path, size_bytes, words in (
        ("own", EDITS, 4 * 2**20, "--max-upload"),
        ("bob", EDITS, 2 * 2**20, "Uploads are limited to 1.0 MiB"),  # ann's last edit still counts
        ("own", GENERATIONS, 5 * 2**19, "Send pictures as files"),
    ):
        files = {"image": ("a.png", bytes(size_bytes))}
        form = http.build_request("POST", path, data={"prompt": "red"}, files=files)
        headers = bearer(key) | {"content-type": form.headers["content-type"]}
        content = form.read() if states_length else iter([form.read()])
        status, _, message = refusal(http.post(path, content=content, headers=headers))
        assert (status, words in message) == (413, True), message


def test_an_edit_counts_after_its_call_unless_it_was_refused_unread(http):
    def status(**fields):
        files = {"image": ("a.png", SCENE.read_bytes() + bytes(600_000))}
        data = {"prompt": "red"} | QUICK | fields
        return http.post(EDITS, data=data, files=files, headers=bearer("cyd")).status_code

    assert [status(n=0), status(model="absent"), status(), status()] == [400, 400, 200, 413]


def test_a_task_without_an_offered_model_says_so():
    settings = Settings(demo=True, offer=("demo-flux",))
    with pytest.raises(Refusal, match="No model that can edit without a mask is offered"):
        batches._model(SimpleNamespace(resolver=Resolver(settings)), "gpt-image-1", "edit", False)


def test_a_keys_visitor_outlasts_a_restart_and_its_cookie_ends_with_the_key(tmp_path):
    settings = Settings(public=True, api_keys=("ann", "bob"), data_dir=tmp_path)
    rules, again = access.decide(settings)[0], access.decide(settings)[0]
    ann = rules.holder_of("ann")
    assert ann == again.holder_of("ann") not in (None, OWNER, rules.holder_of("bob"))
    header = rules.set_cookie(access.Caller("a" * 32, ann))
    cookie = header.partition(";")[0].partition("=")[2]
    assert again.caller(cookie).visitor == ann
    assert replace(rules, api_keys=("bob",)).caller(cookie) == access.Caller("a" * 32)


def test_a_workstation_with_a_login_prints_a_key_for_programs(tmp_path):
    rules, [printed] = access.decide(Settings(auth=("team", "word"), data_dir=tmp_path))
    assert rules.needs_cookies
    assert rules.holder_of(printed.split()[-1]) == OWNER
    assert rules.holder_of("") is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"api_keys": ("ann",)}, "Add --public"),
        ({"api_keys": ("ann",), "owner_key": "ann", "public": True}, "also the --owner-key"),
        ({"api_keys": ("s\u00e9same",), "public": True}, "letters and digits"),
    ],
)
def test_keys_that_would_not_do_what_they_seem_to_are_refused(tmp_path, options, words):
    with pytest.raises(BadInput, match=words):
        access.decide(Settings(data_dir=tmp_path, **options))
