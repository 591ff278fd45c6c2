"""Logging in, owning and logging out, in a browser. The frame's site is another loopback name."""

import contextlib
import functools
import http.server
import re
import threading

import httpx
import pytest
from playwright.sync_api import expect

from shardstudio.settings import ASSETS
from shardstudio.store.inputs import Inputs, digest_of
from shardstudio_ui.server import access
from tests.ui.driving import SHAPES, field, generate, slide, start_flux
from tests.ui.serving import Server

DEMO = "--demo", "--virtual-gpus", "1", "--owner-key", "the-key"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    space = Server(tmp_path_factory.mktemp("space"), *DEMO, "--auth", "team:word", SPACE_ID="a/b")
    public = Server(tmp_path_factory.mktemp("public"), *DEMO, "--public", "--api-keys", "chat")
    with contextlib.ExitStack() as stack:  # they start side by side
        stack.push(public)
        yield stack.enter_context(space), public.__enter__()


@pytest.fixture
def space(servers):
    """With a login."""
    return servers[0]


@pytest.fixture
def public(servers):
    """Not a Space, so no browser sends its cookie from another site's frame."""
    return servers[1]


@pytest.fixture
def context(browser):
    with browser.new_context(viewport={"width": 1440, "height": 1100}) as context:
        yield context


@pytest.fixture
def framed(context, tmp_path):
    """Opens an address in a frame on localhost. A private context blocks third-party cookies."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()

        def open_frame(address, attributes=""):
            frame = f'<iframe src="{address}" width="1400" height="1000" {attributes}></iframe>'
            (tmp_path / "index.html").write_text(frame)
            page = context.new_page()
            page.goto(f"http://localhost:{site.server_port}/")
            return page, page.frame_locator("iframe")

        yield open_frame
        site.shutdown()


def log_in(page):
    page.get_by_label("username").fill("team")
    page.get_by_label("password").fill("word")
    page.get_by_role("button", name="Login").click()
    expect_running(page)


def expect_running(page):
    expect(page.locator("#panel .verdict")).to_be_visible()


def opened(context, address):
    page = context.new_page()
    page.goto(address)
    return page


def ownership(page):
    return page.get_by_text("You are the owner.")


def status_of(page, address):
    return page.evaluate("async a => (await fetch(a)).status", address)


def test_a_login_holds_in_a_frame_without_third_party_cookies_and_ends_there(space, framed):
    _, frame = framed(space.address)
    log_in(frame)
    third_party = "() => (document.cookie = 'a=1; SameSite=None; Secure', document.cookie)"
    assert frame.locator("body").evaluate(third_party) == ""
    frame.get_by_role("link", name="Log out").click()
    log_in(frame)
    expect(frame.get_by_role("alertdialog")).to_have_count(0)


def test_an_api_key_shows_its_pictures_until_the_browser_logs_out(public, context):
    asked = {"json": {"prompt": "from a chat", "steps": 1}, "timeout": 120}
    address = f"{public.address}/v1/images/generations"
    httpx.post(address, headers={"authorization": "Bearer chat"}, **asked).raise_for_status()
    page = opened(context, f"{public.address}/?key")
    page.get_by_label("API key").fill("chat")
    page.get_by_role("button", name="Use this key").click()
    expect(page.get_by_text("You see an API key's pictures.")).to_be_visible()
    expect(page.locator("#side").get_by_text("from a chat")).to_be_visible()
    expect(ownership(page)).to_be_hidden()
    with page.expect_navigation():
        page.get_by_role("link", name="Log out").click()
    expect_running(page)
    expect(page.get_by_role("link", name="Log out")).to_be_hidden()
    expect(page.get_by_text("from a chat")).to_have_count(0)


def test_a_frame_that_keeps_no_cookies_offers_the_apps_own_address(space, public, framed, context):
    sandbox = 'sandbox="allow-scripts allow-forms allow-popups allow-popups-to-escape-sandbox"'
    for server, attributes, arrive in ((public, "", expect_running), (space, sandbox, log_in)):
        page, frame = framed(server.address, attributes)
        expect(frame.get_by_role("alertdialog")).to_contain_text("keeps no cookies in this frame")
        with context.expect_page() as new:
            frame.get_by_role("link", name="Open it in a new tab").click()
        page.close()
        arrive(new.value)
        assert new.value.url == f"{server.address}/"
        expect(new.value.get_by_role("alertdialog")).to_have_count(0)
        new.value.close()


def test_an_open_tab_goes_on_when_its_browser_becomes_the_owner(public, context):
    page = opened(context, public.address)
    expect_running(page)
    expect(ownership(page)).to_be_hidden()
    (name,) = (
        c["value"].partition(".")[0] for c in context.cookies() if c["name"] == access.COOKIE
    )
    inputs = Inputs(public.data / ".store/inputs")
    own, strangers = (
        f"studio/input/{inputs.take(visitor, ASSETS / 'examples' / file).parent.name}"
        for visitor, file in ((name, "scene.png"), ("f" * 32, "shapes.png"))
    )
    file = {"name": "mine.png", "mimeType": "image/png", "buffer": b"mine"}
    sent = context.request.post(f"{public.address}/gradio_api/upload", multipart={"files": file})
    addresses = own, f"gradio_api/file={sent.json()[0]}", strangers
    assert [status_of(page, address) for address in addresses] == [200, 200, 404]

    second = opened(context, f"{public.address}/?owner=a-typo")
    expect(second.get_by_role("alert")).to_contain_text("That owner key is wrong")
    second.goto(f"{public.address}/?owner")
    second.get_by_label("Owner key").fill("the-key")
    second.get_by_role("button", name="Become the owner").click()
    expect(second).to_have_url(f"{public.address}/")
    second.close()

    expect(ownership(page)).to_be_visible()
    assert [status_of(page, address) for address in addresses] == [200, 200, 404]
    page.get_by_role("tab", name="Hardware").click()
    page.get_by_role("button", name="Apply", exact=True).click()
    expect(page.locator("#hardware-applied")).to_contain_text("Applied.")

    page.get_by_role("link", name="Log out").click()
    page.wait_for_function("document.documentElement.dataset.role === 'visitor'")
    assert [status_of(page, address) for address in addresses] == [404, 403, 404]


def test_logging_out_leaves_nothing_of_the_owner_in_any_tab(public, context):
    first = opened(context, f"{public.address}/?owner=the-key")
    assert first.url == f"{public.address}/"
    expect(ownership(first)).to_be_visible()
    start_flux(first, "zebrasecret")
    slide(first, "Steps", 1)
    (made,) = generate(first, public, "flux")
    picture = first.locator("#flux-result .surface > img").get_attribute("src")
    second = opened(context, public.address)
    expect(field(second, "Prompt")).to_have_value("zebrasecret")
    second.get_by_role("link", name="Log out").click()
    second.wait_for_function("document.documentElement.dataset.role === 'visitor'")
    expect(first.get_by_role("alertdialog")).to_contain_text("You are logged out")
    expect(first.locator("img, textarea")).to_have_count(0)
    first.get_by_role("link", name="Reload").click()
    for page in (second, first):
        expect_running(page)
        expect(field(page, "Prompt")).to_have_value("")
        assert status_of(page, picture) == 404  # not from the browser's cache either
        seen = page.content() + page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        assert [t for t in ("zebrasecret", made.name, digest_of(SHAPES)) if t in seen] == []
    second.close()
    first.get_by_role("tab", name="Hardware").click()
    expect(first.locator("#hardware-apply")).to_have_text("Only the owner can apply these")
    expect(ownership(first)).to_be_hidden()


def test_the_next_login_is_not_the_owner_and_others_stay_logged_in(space, context):
    login = {"username": "team", "password": "word"}
    with httpx.Client(base_url=space.address) as other:
        assert other.post("login", data=login).is_success
        page = opened(context, f"{space.address}/?owner=the-key")
        log_in(page)
        expect(ownership(page)).to_be_visible()
        cookies = "; ".join(f"{c['name']}={c['value']}" for c in context.cookies())
        opened(context, f"{space.address}/logout").close()
        expect(page.get_by_role("alertdialog")).to_contain_text("You are logged out")
        page.get_by_role("link", name="Reload").click()
        log_in(page)
        expect(page.locator("html")).to_have_attribute("data-role", "visitor")
        context.clear_cookies(name=re.compile("access-token"))  # as void as after a restart
        expect(page.get_by_role("alertdialog")).to_contain_text("Your login has ended")
        page.get_by_role("alertdialog").get_by_role("link", name="Log out").click()
        log_in(page)
        before = {c["value"] for c in context.cookies()}
        opened(context, f"{space.address}/logout").close()
        expect(page.get_by_role("alertdialog")).to_contain_text("You are logged out")
        assert not before & {c["value"] for c in context.cookies()}  # a visitor is forgotten too
        assert httpx.get(f"{space.address}/gradio_api/file=//host/share").status_code == 401
        assert other.get("config").status_code == 200
        assert httpx.get(f"{space.address}/config", headers={"cookie": cookies}).status_code == 401


def test_a_workstation_takes_posts_only_from_pages_on_the_same_machine(studio):
    def post(origin):
        headers = {"origin": origin, "sec-fetch-site": "cross-site"}
        return httpx.post(f"{studio.address}/studio/none", json={}, headers=headers).status_code

    assert [post(o) for o in ("null", "https://site.invalid", "http://localhost:1")] == [
        403,
        403,
        404,
    ]
