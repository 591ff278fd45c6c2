"""OpenAI's routes on a workstation, with the real client and with what front ends really send."""

import base64
import contextlib
import io
import json
import re
import shutil
import socket
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from gradio_client import Client, handle_file
from PIL import Image

from shardstudio.engine import OWNER
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import ASSETS
from shardstudio_ui.files import Files
from shardstudio_ui.openai_api import answers, batches
from shardstudio_ui.openai_api.schema import Picture, Pictures
from tests.jobs import pixels, wait_until

SCENE, SHAPES = ASSETS / "examples/scene.png", ASSETS / "examples/shapes.png"
QUICK = {"steps": 2, "seed": 5}
HOLE = np.s_[8:24, 16:48]


@pytest.fixture
def client(studio):
    with openai.OpenAI(base_url=f"{studio.address}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def http(studio):
    with httpx.Client(base_url=studio.address, timeout=120) as client:
        yield client


@pytest.fixture
def gradio(studio):
    return Client(studio.address, verbose=False)


def opened(picture):
    return Image.open(io.BytesIO(base64.b64decode(picture.b64_json, validate=True)))


def record(picture):
    return json.loads(opened(picture).info["shardstudio"])


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def scene():
    return pixels(SCENE)[:64, :64, :3].astype(np.uint8)


def with_hole(colours):
    alpha = np.full((64, 64), 255, np.uint8)
    alpha[HOLE] = 0
    return png(np.dstack([colours, alpha]))


def refusal(answer):
    error = answer.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return answer.status_code, error["param"], error["message"]


def test_a_picture_is_that_of_the_other_api_and_is_in_history(client, gradio, studio):
    own = {"steps": 2, "seed": 7, "guidance": 2.5, "loras": {"style.safetensors": 0.7}}
    answer = client.images.generate(
        model="my-flux", prompt="red \u732b", n=2, size="64x32", extra_body=own
    )
    expected, _ = gradio.predict(
        model="my-flux",
        prompt="red \u732b",
        count=2,
        size="64x32",
        api_name="/flux_controlnet",
        **own,
    )
    assert (answer.model, answer.size, answer.output_format) == ("my-flux", "64x32", "png")
    assert ([picture.seed for picture in answer.data], answer.notices) == ([7, 8], [])
    for picture, file in zip(answer.data, expected, strict=True):
        assert np.array_equal(pixels(opened(picture)), pixels(file))
        assert record(picture) == read_record(Path(file))
    assert not np.array_equal(*(pixels(opened(picture)) for picture in answer.data))
    kept = {path.read_bytes() for path in studio.pictures()}
    assert {base64.b64decode(picture.b64_json) for picture in answer.data} <= kept


def test_every_model_name_of_openais_is_known_as_one():
    names = typing.get_args(openai.types.ImageModel)
    assert len(names) > 10
    assert [name for name in names if not batches._OPENAI_MODELS.fullmatch(name)] == []


@pytest.mark.parametrize(
    ("sent", "key", "kind"),
    [
        # LibreChat's image tools, its DALL-E tool, and Open WebUI
        (
            {"model": "gpt-image-1", "n": 1, "background": "auto", "output_format": "webp"}
            | {"output_compression": 100, "quality": "auto", "size": "auto"},
            "b64_json",
            "WEBP",
        ),
        ({"model": "dall-e-3", "quality": "standard", "style": "vivid", "n": 1}, "url", "PNG"),
        ({"model": "dall-e-2", "size": "64x64", "response_format": "b64_json"}, "b64_json", "PNG"),
        (
            {"model": "", "n": None, "size": "", "output_format": "jpeg", "response_format": "url"}
            | {"output_compression": 0},
            "url",
            "JPEG",
        ),
    ],
)
def test_front_ends_get_the_default_model_in_the_form_that_they_read(http, sent, key, kind):
    answer = http.post(
        "/v1/images/generations?api-version=1", json={"prompt": "red"} | QUICK | sent
    )
    answer = answer.json()
    [picture] = answer["data"]
    assert (set(picture), answer["model"], answer["notices"]) == ({key, "seed"}, "demo-flux", [])
    if key == "url":
        fetched = http.get(picture["url"])
        assert fetched.headers["content-type"] == f"image/{kind.lower()}"
    data = fetched.content if key == "url" else base64.b64decode(picture[key])
    assert (Image.open(io.BytesIO(data)).format, answer["output_format"]) == (kind, kind.lower())


def test_what_is_not_used_is_told(client):
    answer = client.images.generate(
        prompt="red",
        size="64 X 64",
        background="transparent",
        moderation="low",
        user="someone",
        extra_body=QUICK | {"num_inference_steps": 9, "grow": 3, "negative_prompt": "blue"},
    )
    told = "\n".join(answer.notices)
    for words in (
        ": 'grow', 'num_inference_steps'.",
        "takes no negative prompt",
        "is not transparent",
    ):
        assert words in told
    assert len(answer.notices) == 3


def test_a_stream_has_an_event_for_each_picture(client):
    events = list(
        client.images.generate(prompt="red", n=2, stream=True, partial_images=2, extra_body=QUICK)
    )
    assert [event.type for event in events] == 2 * ["image_generation.completed"]
    assert [record(event)["seed"] for event in events] == [5, 6]
    [event] = client.images.edit(image=SCENE, prompt="red", stream=True, extra_body=QUICK)
    assert (event.type, record(event)["model"]) == ("image_edit.completed", "demo-edit")


def test_the_transparent_part_of_a_mask_is_repainted_whatever_its_colours(client, gradio, tmp_path):
    white_on_black = np.zeros((64, 64), np.uint8)
    white_on_black[HOLE] = 255
    (image := tmp_path / "image.png").write_bytes(png(scene()))
    (mask := tmp_path / "mask.png").write_bytes(png(white_on_black))
    own = QUICK | {"steps": 3, "strength": 0.9, "negative_prompt": "blue", "sampler": "Euler a"}
    [expected], _ = gradio.predict(
        handle_file(image), handle_file(mask), "red", api_name="/sdxl_inpaint", **own
    )
    changed = (pixels(expected) != scene()).any(axis=2)
    assert changed[HOLE].mean() > 0.9
    assert not changed[white_on_black == 0].any()
    # The page would take the first as paint on transparency, and repaint all but the hole.
    for colours in (np.full((64, 64, 3), 255, np.uint8), scene()):
        answer = client.images.edit(
            image=image, mask=with_hole(colours), prompt="red", size="256x256", extra_body=own
        )
        assert np.array_equal(pixels(opened(answer.data[0])), pixels(expected))
    assert answer.size == "64x64"
    assert answer.notices == ["A repainted picture keeps its own size, which is 64x64."]


@pytest.mark.parametrize(
    ("model", "task"),
    [("dall-e-2", "inpaint"), ("demo-inpaint", "inpaint"), ("gpt-image-1", "edit")],
)
def test_without_a_mask_the_model_decides_what_a_hole_means(client, model, task):
    answer = client.images.edit(
        image=with_hole(scene()),
        prompt="red",
        model=model,
        response_format="b64_json",
        extra_body=QUICK,
    )
    assert record(answer.data[0])["pipeline"] == task


def test_several_pictures_keep_their_order_in_any_spelling(client, gradio, http):
    own = {"prompt": "red", "model": "my-klein", "size": "32x32"}
    [expected], _ = gradio.predict(
        handle_file(SCENE), handle_file(SHAPES), api_name="/edit", **own, **QUICK
    )
    answer = client.images.edit(image=[SCENE, SHAPES], **own, extra_body=QUICK)
    assert np.array_equal(pixels(opened(answer.data[0])), pixels(expected))
    files = {
        "image[1]": ("../a:b", SHAPES.read_bytes()),
        "image[0]": ("../a:b", SCENE.read_bytes()),
    }
    form = http.build_request("POST", "/v1/images/edits", data=own | QUICK, files=files)
    # Without its length, as LibreChat sends what it streams from its own storage.
    headers = {"content-type": form.headers["content-type"]}
    [picture] = http.post(form.url, content=iter([form.read()]), headers=headers).json()["data"]
    assert np.array_equal(pixels(opened(Picture(**picture))), pixels(expected))


@pytest.mark.parametrize(
    "loras", [{"style.safetensors": 0.5}, ["style.safetensors:0.5"], '{"style.safetensors": 0.5}']
)
def test_a_form_takes_loras_as_clients_spell_them(client, loras):
    own = QUICK | {"loras": loras}
    answer = client.images.edit(
        image=with_hole(scene()), prompt="red", model="my-flux", extra_body=own
    )
    [lora] = record(answer.data[0])["loras"]
    assert (lora["name"], lora["weight"]) == ("style.safetensors", 0.5)


def test_models_have_their_tasks_and_an_unknown_one_is_refused_with_the_list(client, studio):
    tasks = {model.id: model.tasks for model in client.models.list()}
    assert next(iter(tasks)) == "demo-flux"
    assert tasks["my-flux"] == ["draw", "inpaint", "upscale"]
    assert (tasks["demo-edit"], "style.safetensors" in tasks) == (["edit"], False)
    assert client.models.retrieve("my-klein").tasks == ["draw", "edit"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("a/b")
    for name in (
        "midjourney",
        "someone/model",
        str(studio.data.parent / "models/my-klein/../my-flux"),
        "demo-inpaint",
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            client.images.generate(model=name, prompt="red")
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
        assert "Choose from demo-flux, my-flux, my-klein." in caught.value.message


def test_a_wrong_generation_is_refused_with_its_field(http):
    for sent, param, words in (
        ({"prompt": None}, "prompt", "missing"),
        ({"prompt": "\ud800"}, "prompt", "prompt"),
        ({"prompt": "a" * 5000}, None, "--max-prompt"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"n": "2"}, "n", "valid integer"),
        ({"steps": True}, "steps", "valid integer"),
        ({"steps": 0}, None, "from 1 to 1000"),
        ({"size": "large"}, None, "large"),
        ({"size": "65x64"}, None, "Try 64x64"),
        ({"output_format": "gif"}, "output_format", "'png', 'jpeg' or 'webp'"),
        ({"image": "data:image/png;base64,"}, "image", "/v1/images/edits"),
        ({"loras": 3}, "loras", "map of names"),
        ({"loras": {"absent": 1}}, None, "absent"),
    ):
        body = json.dumps({"prompt": "red"} | sent)
        headers = {"content-type": "application/json"}
        found = refusal(http.post("/v1/images/generations", content=body, headers=headers))
        assert (*found[:2], words in found[2]) == (400, param, True), (sent, found)
    for content, kind in (
        ("{", "application/json"),
        ("[]", "application/json"),
        ("{}", "text/plain"),
    ):
        answer = http.post(
            "/v1/images/generations", content=content, headers={"content-type": kind}
        )
        assert refusal(answer)[::2] == (
            400,
            "Send a JSON object, with Content-Type: application/json.",
        )
    assert refusal(http.post("/v1/chat/completions", json={}))[0] == 404
    assert refusal(http.get("/v1/images/generations"))[0] == 405


def test_a_wrong_edit_is_refused_with_its_true_cause(http):
    image, hole = ("image", ("a.png", png(scene()))), with_hole(scene())
    wide = np.zeros((16, 64, 4), np.uint8)
    for data, files, words in (
        ({}, [("mask", ("m.png", hole))], "image is missing"),
        ({"image": "https://pictures.example/a.png"}, [("mask", ("m.png", hole))], "not fetched"),
        ({}, [("image", ("notes.png", b"some text"))], "picture 'notes.png'"),
        ({}, [image, ("mask", ("m.png", b"some text"))], "mask 'm.png'"),
        ({}, [image, ("mask", ("m.png", png(scene())))], "no transparent part"),
        ({}, [image, ("mask", ("m.png", png(wide)))], "64x16"),
        ({}, [image, image, ("mask", ("m.png", hole))], "one picture"),
        ({}, 4 * [image], "at most 3"),
        ({}, [image, ("markup", ("m.png", hole))], "markup is not supported"),
        ({"model": "demo-inpaint"}, [image], "can edit without a mask"),
        ({}, [image, ("mask[]", ("m.png", hole))], "'mask[]' would not be used"),
        ({"size": "large"}, [image, ("mask", ("m.png", hole))], "large"),
        ({"loras": '{"a": '}, [image], "cannot be read"),
        ({"loras": '["a",' + "[" * 50_000}, [image], "cannot be read"),
        ({"n": "two"}, [image], "value of n"),
    ):
        found = refusal(http.post("/v1/images/edits", data={"prompt": "red"} | data, files=files))
        assert (found[0], words in found[2]) == (400, True), found
    as_json = http.post("/v1/images/edits", json={"prompt": "red", "images": []})
    assert "multipart/form-data" in refusal(as_json)[2]


def test_only_this_machine_is_answered(http):
    for headers in (
        {"host": "rebound.example:7860"},
        {"x-forwarded-for": "203.0.113.9"},
        {"origin": "https://other.example", "sec-fetch-site": "cross-site"},
        {"origin": "null"},
    ):
        for route in ("POST /v1/images/edits", "POST /v1/unload", "GET /v1/models", "GET /health"):
            assert refusal(http.request(*route.split(), headers=headers))[0] == 403, headers
    own_front_end = {"origin": "http://localhost:3000", "sec-fetch-site": "same-site"}
    assert http.get("/v1/models", headers=own_front_end).status_code == 200


def test_an_address_tells_nothing_and_ends_with_its_picture(client, http):
    answer = client.images.generate(prompt="red", n=2, response_format="url", extra_body=QUICK)
    names = [re.fullmatch(r".*/v1/results/([0-9a-f]{32})\.png", p.url)[1] for p in answer.data]
    assert names[0][:8] != names[1][:8]
    assert refusal(http.get(f"/v1/results/{names[0][::-1]}.png"))[0] == 404
    links = answers.Links()
    with contextlib.closing(Files()) as files:
        for end in (
            lambda: files.remove_copies(OWNER, [SCENE]),  # as Delete does
            lambda: links._files.expire(links._files.timer() + 3601),
        ):
            name = links.add(Path(files.publish(OWNER, SCENE)))
            assert links.response(name).path.read_bytes() == SCENE.read_bytes()
            end()
            with pytest.raises(answers.Refusal, match="no such picture"):
                links.response(name)


def test_a_picture_that_is_deleted_meanwhile_does_not_take_the_others_with_it(client, studio):
    with ThreadPoolExecutor(1) as pool:
        own = {"seed": 987650, "steps": 25}
        call = pool.submit(client.images.generate, prompt="red", n=3, extra_body=own)
        wait_until(lambda: list(studio.data.glob("*-987650.png")))[0].unlink()
    assert [record(picture)["seed"] for picture in call.result().data] == [987651, 987652]
    assert call.result().notices == ["Deleted from History meanwhile: 1 picture."]


def test_a_model_of_the_users_wins_over_a_name_of_openais(client, studio):
    folder = shutil.copytree(ASSETS / "demo/flux", studio.data.parent / "models/dall-e-style")
    try:
        assert "dall-e-style" in [model.id for model in client.models.list()]
        answer = client.images.generate(model="dall-e-style", prompt="red", extra_body=QUICK)
        assert record(answer.data[0])["model"] == "dall-e-style"
    finally:
        client.post("/unload", cast_to=object)  # on Windows, its files are in use
        shutil.rmtree(folder)
        client.models.list()


def test_base64_in_pieces_is_that_of_the_whole_file(tmp_path):
    data = np.random.default_rng(0).bytes(2 * answers._PIECE_BYTES + 1)
    (file := tmp_path / "a.png").write_bytes(data)
    fields = {"created": 1, "model": 'a"}', "size": "1x1", "output_format": "png", "notices": ["}"]}
    pieces = answers._body(
        Pictures(**fields, data=[Picture(seed=1), Picture(seed=2)]), [file, file]
    )
    pictures = [{"seed": seed, "b64_json": base64.b64encode(data).decode()} for seed in (1, 2)]
    assert json.loads(b"".join(pieces)) == fields | {"data": pictures}


def test_hanging_up_cancels_the_job_and_only_then_can_the_owner_unload(http, gradio):
    def state():
        jobs = gradio.predict(api_name="/jobs")
        return next((job["state"] for job in jobs if job["prompt"] == "hung up"), None)

    def weights():
        return [gpu["weights_bytes"] for gpu in gradio.predict(api_name="/gpus")]

    body = json.dumps({"prompt": "hung up", "n": 500, "steps": 150})
    head = "POST /v1/images/generations HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: state() == "running" and any(weights()))
        assert refusal(http.post("/v1/unload"))[0] == 409
    wait_until(lambda: state() == "cancelled")
    wait_until(lambda: http.post("/v1/unload").status_code == 200)
    assert not any(weights())


def test_the_routes_describe_themselves(http):
    schemas = http.get("/v1/openapi.json").json()["components"]["schemas"]
    assert {"prompt", "size", "seed", "loras"} <= set(schemas["Generation"]["properties"])
    assert {"image", "mask", "strength"} <= set(schemas["Edit"]["properties"])
