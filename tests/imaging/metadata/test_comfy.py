import copy
import math

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardstudio.errors import BadInput
from shardstudio.requests.tasks import Lora
from tests.imaging.metadata.foreign import assert_notes, restored, values


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def to(key, slot=0):
    return [key, slot]


def changed(graph, key, **inputs):
    return graph | {key: node(graph[key]["class_type"], **graph[key]["inputs"] | inputs)}


def saving(sampler, vae):
    return {
        "decode": node("VAEDecode", samples=to(sampler), vae=vae),
        "save": node("SaveImage", images=to("decode"), filename_prefix="ComfyUI"),
    }


PROMPTS = {"positive": to("good"), "negative": to("bad")}
SDXL = {
    "unused": node("KSampler", seed=1, model=to("ckpt"), latent_image=to("empty")),
    "ckpt": node("CheckpointLoaderSimple", ckpt_name="xl\\juggernautXL.safetensors"),
    "ink": node("LoraLoader", model=to("ckpt"), lora_name="ink.safetensors", strength_model=0.6),
    "film": node("LoraLoaderModelOnly", model=to("ink"), lora_name="film v1.5", strength_model=1),
    "good": node("CLIPTextEncode", text="a (dog:1.2) [sic]", clip=to("ckpt", 1)),
    "bad": node("CLIPTextEncodeSDXL", text_g="blur", text_l="blur", clip=to("ckpt", 1)),
    "empty": node("EmptyLatentImage", width=832, height=1216, batch_size=1),
    "sampler": node(
        "KSampler",
        **{"seed": 5, "steps": 30, "cfg": 6.5, "sampler_name": "dpmpp_2m_sde_gpu", "denoise": 1.0},
        **{"scheduler": "karras", "model": to("film"), "latent_image": to("empty"), **PROMPTS},
    ),
    **saving("sampler", to("ckpt", 2)),
}
FLUX = {
    "unet": node("UnetLoaderGGUF", unet_name="flux1-dev-Q8_0.gguf"),
    "loras": node(
        "Power Lora Loader (rgthree)",
        model=to("unet"),
        lora_1={"on": True, "lora": "ink.safetensors", "strength": 0.7},
        lora_2={"on": False, "lora": "film v1.5.safetensors", "strength": 1},
    ),
    "clip": node("DualCLIPLoader", clip_name1="t5xxl_fp16", clip_name2="clip_l", type="flux"),
    "vae": node("VAELoader", vae_name="ae.sft"),
    "words": node("PrimitiveStringMultiline", value="a sign [red]"),
    "text": node("CLIPTextEncode", text=to("words"), clip=to("clip")) | {"is_changed": [math.nan]},
    "guidance": node("FluxGuidance", conditioning=to("text"), guidance=2.5),
    "guider": node("BasicGuider", model=to("loras"), conditioning=to("guidance")),
    "seed": node("Seed (rgthree)", seed=7),
    "noise": node("RandomNoise", noise_seed=to("seed")),
    "euler": node("KSamplerSelect", sampler_name="euler"),
    "sigmas": node("BasicScheduler", scheduler="simple", steps=20, denoise=1, model=to("unet")),
    "side": node("PrimitiveInt", value=768),
    "empty": node("EmptySD3LatentImage", width=to("side"), height=to("side")),
    "sampler": node(
        "SamplerCustomAdvanced",
        **{"noise": to("noise"), "guider": to("guider"), "sampler": to("euler")},
        **{"sigmas": to("sigmas"), "latent_image": to("empty")},
    ),
    **saving("sampler", to("vae")),
}
PICTURE = {"load": node("LoadImage", image="a.png"), "start": node("VAEEncode", pixels=to("load"))}


def test_ksampler_with_a_checkpoint(tmp_path):
    result = restored(tmp_path, prompt=SDXL)
    assert (result.tool, result.request.kind) == ("ComfyUI", "flux")
    assert values(result, "prompts", "negative_prompt") == ((r"a (dog:1.2) \[sic\]",), "blur")
    assert values(result, "steps", "guidance", "seed", "size") == (30, 6.5, 5, (832, 1216))
    assert values(result, "model", "sampler") == ("here/juggernautXL", "dpm++-2m-sde-karras")
    assert result.request.loras == (Lora("here/ink", 0.6), Lora("here/film v1.5"))
    assert_notes(result, "other noise")


def test_a_custom_sampler_with_flux_in_parts(tmp_path):
    result = restored(tmp_path, prompt=FLUX)
    assert values(result, "kind", "prompts", "strength") == ("flux", ("a sign [red]",), None)
    assert values(result, "steps", "guidance", "seed", "size") == (20, 2.5, 7, (768, 768))
    assert values(result, "model", "vae", "text_encoder", "text_encoder_2") == tuple(
        f"here/{name}" for name in ("flux1-dev-Q8_0", "ae", "clip_l", "t5xxl_fp16")
    )
    assert result.request.loras == (Lora("here/ink", 0.7),)
    assert_notes(result, "other noise")


def test_sampler_custom_with_nodes_that_are_named_for_their_value(tmp_path):
    sampler = node(
        "SamplerCustom",
        **{"noise_seed": 3, "cfg": 2, "sampler": to("sde"), "sigmas": to("karras")},
        **{"model": to("ckpt"), "latent_image": to("empty"), **PROMPTS},
    )
    more = {"sde": node("SamplerDPMPP_SDE", eta=1), "karras": node("KarrasScheduler", steps=6)}
    result = restored(tmp_path, prompt=SDXL | more | {"sampler": sampler})
    assert values(result, "seed", "guidance", "steps", "sampler") == (3, 2, 6, "dpm++-sde-karras")


def test_a_stack_of_loras_in_one_node(tmp_path):
    rows = {"lora_01": "ink.safetensors", "strength_01": 0.4, "lora_02": "None", "strength_02": 1}
    stack = node("Lora Loader Stack (rgthree)", model=to("unet"), **rows)
    result = restored(tmp_path, prompt=FLUX | {"loras": stack})
    assert result.request.loras == (Lora("here/ink", 0.4),)
    assert_notes(result, "other noise")


def test_without_its_model_the_graph_tells_the_task(tmp_path):
    graph = changed(FLUX, "unet", unet_name="gone.gguf")
    assert values(restored(tmp_path, prompt=graph), "kind", "model") == ("flux", None)
    graph |= PICTURE | {"ref": node("ReferenceLatent", conditioning=to("text"), latent=to("start"))}
    result = restored(tmp_path, prompt=changed(graph, "guidance", conditioning=to("ref")))
    assert values(result, "kind", "prompts") == ("edit", ("a sign [red]",))


def test_a_start_from_a_picture_gives_the_strength(tmp_path):
    graph = changed(FLUX | PICTURE, "sampler", latent_image=to("start"))
    result = restored(tmp_path, prompt=changed(graph, "sigmas", denoise=0.6))
    assert values(result, "strength", "size") == (0.6, None)
    assert_notes(result, "Divide steps", "other noise")
    graph = changed(SDXL | PICTURE, "sampler", latent_image=to("start"), start_at_step=12)
    assert restored(tmp_path, prompt=graph).request.strength == 0.6


def test_what_cannot_be_restored_costs_only_itself(tmp_path):
    graph = SDXL | {
        "control": node("ControlNetApplyAdvanced", **PROMPTS, strength=1),
        "freeu": node("FreeU_V2", model=to("film"), b1=1.3),
        "sum": node("SimpleMath+", value="a*2", a=10),
        "skip": node("CLIPSetLastLayer", clip=to("ckpt", 1), stop_at_clip_layer=-3),
        "larger": node("LatentUpscale", samples=to("sampler"), width=2048, height=2048),
        "again": node("KSampler", model=to("ckpt"), latent_image=to("larger"), cfg=2, denoise=0.4),
        **saving("again", to("ckpt", 2)),
    }
    graph = changed(graph, "sampler", positive=to("control"), negative=to("control", 1))
    graph = changed(graph, "sampler", seed=2**64 - 1, model=to("freeu"), steps=to("sum"))
    result = restored(tmp_path, prompt=changed(graph, "good", clip=to("skip"), text="a dog"))
    assert values(result, "prompts", "negative_prompt") == (("a dog",), "blur")
    assert values(result, "seed", "steps", "guidance", "size") == (None, None, 6.5, (832, 1216))
    assert (len(result.request.loras), result.request.clip_skip) == (2, 3)
    assert_notes(
        result,
        *("seed is 1844", "steps input", "2 samplers", "ControlNets", "FreeU_V2"),
    )


def test_the_name_of_the_file_tells_which_picture_it_is(tmp_path):
    graph = SDXL | {"other": node("SaveImage", images=to("unused"), filename_prefix="tries/b")}
    assert restored(tmp_path, "b_00001_.png", prompt=graph).request.seed == 1
    assert_notes(restored(tmp_path, "ComfyUI_00001_.png", prompt=graph), "noise")
    assert_notes(restored(tmp_path, prompt=graph), "several pictures", "noise")


def test_parameters_stand_in_for_a_prompt_that_a_node_made(tmp_path):
    graph = FLUX | PICTURE | {"words": node("Captioner", image=to("load"))}
    assert_notes(restored(tmp_path, prompt=graph), "Type it", "text input", "no match", "noise")
    result = restored(tmp_path, prompt=graph, parameters="a cat\nSteps: 4, Seed: 1, Size: 64x64")
    assert (result.tool, result.request.prompts) == ("ComfyUI", ("a cat",))


def test_cycles_end(tmp_path):
    graph = changed(changed(FLUX, "loras", model=to("loras")), "side", value=to("side"))
    graph = changed(graph, "guidance", conditioning=to("guidance"))
    result = restored(tmp_path, prompt=changed(graph, "empty", samples=to("sampler")))
    assert values(result, "steps", "model", "size", "prompts") == (20, None, None, ("",))


KEYS = st.sampled_from(sorted(FLUX | SDXL))
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 10**400, math.nan, math.inf, "", "\ud800", "/etc/x", "small"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([FLUX, SDXL]), st.data())
def test_a_damaged_graph_gives_notes_or_a_refusal(tmp_path, graph, data):
    graph = copy.deepcopy(graph | PICTURE)
    places = [(key, name) for key, entry in graph.items() for name in entry["inputs"]]
    links = st.sampled_from([*graph, "gone"]).map(to)
    for key, name in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=8)):
        graph[key]["inputs"][name] = data.draw(JUNK | links)
    try:
        result = restored(
            tmp_path, prompt=graph | data.draw(st.dictionaries(KEYS, JUNK, max_size=1))
        )
    except BadInput as error:
        assert "another tool's settings" in str(error)
        return
    assert all(note.isprintable() and len(note) < 1000 for note in result.notes)
    names = values(result, "model", "vae", "text_encoder", "text_encoder_2")
    names += tuple(lora.source for lora in result.request.loras)
    assert all(name.startswith("here/") for name in names if name is not None)
