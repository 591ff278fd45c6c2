"""Settings in EXIF, and those of InvokeAI."""

import json

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from shardstudio.cli.repeating import values_from
from shardstudio.errors import BadInput
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records.restoring import restore
from shardstudio.requests.tasks import DrawRequest, Lora
from shardstudio.settings import Settings
from tests.imaging.metadata.foreign import assert_notes, find, png, restored, values
from tests.imaging.metadata.test_comfy import FLUX, changed, node

PROMPT = "a café 一 🐱"
FORGE = f"{PROMPT}\nSteps: 2, CFG scale: 1, Distilled CFG Scale: 3, Seed: 7, Size: 64x64"
GRAPH = changed(FLUX, "words", value=PROMPT)
TAGS = ExifTags.Base


def saved(path, tags):
    exif = Image.Exif()
    exif[TAGS.Software] = "x"  # Pillow writes no EXIF into an AVIF file without such a tag
    for tag, value in tags.items():
        (exif.get_ifd(ExifTags.IFD.Exif) if tag == TAGS.UserComment else exif)[tag] = value
    Image.new("RGB", (16, 16)).save(path, exif=exif)
    return path


def comment(text, encoding="utf-16-be", start=b"UNICODE\0"):
    return {TAGS.UserComment: start + text.encode(encoding)}


LAYOUTS = {
    "forge": comment(FORGE),
    "little-endian": comment(FORGE, "utf-16-le"),
    "with a byte order mark": comment(FORGE, "utf-16"),
    "utf-8": comment(FORGE + "\0", "utf-8", b"ASCII\0\0\0"),
    "bare": comment(FORGE, "utf-8", b""),
    "comfy": {TAGS.Model: f"prompt:{json.dumps(GRAPH)}", TAGS.Make: 'workflow:{"nodes": []}'},
    "was suite": {TAGS.Make: f"Prompt: {json.dumps(GRAPH, ensure_ascii=False)}".encode()},
    "graph in the comment": comment(json.dumps(GRAPH)),
    "both in the comment": comment(json.dumps({"prompt": GRAPH, "workflow": {}})),
    "as text in the comment": comment(json.dumps({"prompt": json.dumps(GRAPH)})),
}


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "png"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_settings_in_exif_are_restored(tmp_path, layout, suffix):
    result = restore(saved(tmp_path / f"a.{suffix}", LAYOUTS[layout]), find)
    assert values(result, "kind", "prompts", "seed") == ("flux", (PROMPT,), 7)


def test_each_file_without_settings_gets_its_own_reason(tmp_path):
    photo = saved(tmp_path / "a.jpg", comment("Our holiday") | {TAGS.Make: "Canon"})
    with pytest.raises(BadInput, match="holds no Shard Studio settings, nor any of Forge"):
        restore(photo, find)
    with pytest.raises(BadInput, match="holds another tool's settings, but"):
        restore(saved(photo, comment('{"sui_image_params": {"steps": 4}}')), find)
    photo.write_text("a note")
    with pytest.raises(BadInput, match="is damaged, or is no PNG, JPEG"):
        restore(photo, find)


def test_an_animated_png_of_comfyui_is_restored(tmp_path):
    info, frame = PngImagePlugin.PngInfo(), Image.new("RGB", (1, 1))
    for name, value in {"prompt": GRAPH, "workflow": {}}.items():
        info.add(b"comf", f"{name}\0{json.dumps(value)}".encode(), after_idat=True)
    frame.save(tmp_path / "a.png", pnginfo=info, save_all=True, append_images=[frame])
    assert values(restore(tmp_path / "a.png", find), "prompts", "seed") == ((PROMPT,), 7)


@pytest.mark.parametrize("name", ["invokeai_graph", "invokeai_workflow", "sd-metadata", "Dream"])
def test_invokeais_other_texts_are_not_blamed_on_an_editor(tmp_path, name):
    with pytest.raises(BadInput, match="only as InvokeAI's graph or in the form of InvokeAI 2"):
        restored(tmp_path, **{name: "{}"})


INVOKE = {
    "generation_mode": "sdxl_inpaint",
    "positive_prompt": "a (red barn)1.3, (old) well-lit++ [sic] (fog+ sky)-",
    "negative_prompt": "grain--",
    **{"width": 832, "height": 1216, "seed": 9, "steps": 24, "cfg_scale": 6.0, "strength": 0.7},
    "scheduler": "dpmpp_2m_k",
    "model": {"name": "juggernautXL", "base": "sdxl"},
    "vae": {"name": "sdxl_vae"},
    "loras": [{"model": {"name": "ink"}, "weight": 0.5}, {"lora": {"model_name": "film v1.5"}}],
    "refiner_model": {"name": "refiner"},
}


def test_invokeai_with_sdxl(tmp_path):
    result = restored(tmp_path, invokeai_metadata=INVOKE)
    prompt = r"a (red barn:1.3), \(old\) well-(lit:1.21) \[sic\] ((fog:1.1) sky:0.9)"
    assert (result.tool, result.request.kind) == ("InvokeAI", "inpaint")
    assert values(result, "prompts", "negative_prompt") == ((prompt,), "(grain:0.81)")
    assert values(result, "steps", "guidance", "seed", "size") == (24, 6, 9, (832, 1216))
    assert values(result, "sampler", "strength", "vae") == ("dpm++-2m-karras", 0.7, "here/sdxl_vae")
    assert result.request.loras == (Lora("here/ink", 0.5), Lora("here/film v1.5"))
    assert_notes(result, "The refiner", "other noise")


@pytest.mark.parametrize("weight", ["2", "12", "0.5", ".5"])
def test_invokeais_weight_may_be_any_number(tmp_path, weight):
    result = restored(tmp_path, invokeai_metadata={"positive_prompt": f"(a cat){weight}."})
    assert result.request.prompts == (f"(a cat:{weight}).",)


def test_invokeai_with_flux(tmp_path):
    fields = {"generation_mode": "flux_txt2img", "positive_prompt": "C++ (book)", "guidance": 4}
    result = restored(tmp_path, invokeai_metadata=fields | {"model": {"name": "x", "base": "flux"}})
    assert values(result, "kind", "prompts", "guidance") == ("flux", ("C++ (book)",), 4)


def test_generate_repeats_a_jpeg(cli, tmp_path):
    picture = saved(tmp_path / "a.jpg", comment(FORGE))
    flags = "--demo", "--virtual-gpus", 1, "--out", tmp_path, "--guidance", 2
    code, output, errors = cli("generate", "flux", "--from", picture, *flags)
    assert (code, errors.splitlines()[0]) == (0, "note: Restored from a picture of Forge.")
    record = read_record(tmp_path / output.strip())
    assert [record[key] for key in ("prompt", "seed", "steps", "guidance")] == [PROMPT, 7, 2, 2]


def test_generate_does_not_draw_without_a_pictures_lora_unasked(tmp_path):
    picture = png(tmp_path / "a.png", parameters="a cat <lora:gone:1>\nSteps: 2, Seed: 7")
    with pytest.raises(BadInput, match=r"LoRA 'gone' is not here.*--lora none"):
        values_from(picture, "flux", {}, Settings(), print)
    fields = values_from(picture, "flux", {"loras": ["none"]}, Settings(), print)
    assert (DrawRequest(**fields).prompts, fields["loras"]) == (("a cat",), ())


@pytest.mark.parametrize(
    ("texts", "words", "given"),
    [
        ({"parameters": f"{FORGE}, Model: gone"}, "'gone' is not here", {"model": "flux-schnell"}),
        ({"parameters": f"{FORGE}, ControlNet 0: x"}, "--controlnet none", {"controls": []}),
        (
            {"prompt": FLUX | {"words": node("Dice")}},
            "prompt could not be read.*--prompt",
            {"prompts": ["a cat"], "model": "flux-dev", "loras": ["none"]},
        ),
        (
            {"prompt": changed(FLUX | {"dice": node("Dice")}, "loras", lora_01=["dice", 0])},
            "A LoRA gets its name from the node Dice.*--lora none",
            {"model": "flux-dev", "loras": ["none"]},
        ),
    ],
)
def test_generate_draws_with_no_stand_in_unasked(tmp_path, texts, words, given):
    picture, notes = png(tmp_path / "a.png", **texts), []
    with pytest.raises(BadInput, match=words):
        values_from(picture, "flux", {}, Settings(), print)
    fields = values_from(picture, "flux", given, Settings(), notes.append)
    assert DrawRequest(**fields).model == given.get("model")
    assert "model" not in given or not any("is chosen" in note for note in notes)
