"""Settings are followed through the nodes that are known, and through no other."""

import pytest

from shardstudio.requests.tasks import Lora
from tests.imaging.metadata.foreign import assert_notes, restored, values
from tests.imaging.metadata.test_comfy import FLUX, PROMPTS, SDXL, changed, node, to

LOADED = {"model": to("film"), "clip": to("ckpt", 1), "vae": to("ckpt", 2), **PROMPTS}
WHOLE = ((r"a (dog:1.2) \[sic\]",), "blur", "here/juggernautXL")


def through(nodes, model, positive, negative):
    slots = {"model": model, "positive": positive, "negative": negative}
    return changed(SDXL | nodes, "sampler", **{name: to("last", n) for name, n in slots.items()})


def essentials(result):
    return values(result, "prompts", "negative_prompt", "model")


CONTEXT, PIPE = node("Context (rgthree)", **LOADED), node("ToBasicPipe", **LOADED)
WRONG = node("Context (rgthree)", **LOADED | {"positive": to("bad"), "negative": to("good")})
BUNDLES = {
    "context": through({"last": CONTEXT}, 1, 4, 5),
    "contexts in a row": through(
        {"a": WRONG, "last": node("Context Big (rgthree)", base_ctx=to("a"), **PROMPTS)}, 1, 4, 5
    ),
    "context switch": through(
        {
            **{"a": node("Context (rgthree)"), "b": CONTEXT, "c": WRONG},
            "last": node(
                "Context Switch (rgthree)", ctx_01=to("a"), ctx_02=to("b"), ctx_03=to("c")
            ),
        },
        *(1, 4, 5),
    ),
    "context merge": through(
        {
            "a": WRONG,
            "b": CONTEXT,
            "last": node("Context Merge (rgthree)", ctx_1=to("a"), ctx_2=to("b")),
        },
        *(1, 4, 5),
    ),
    "pipe": through({"a": PIPE, "last": node("FromBasicPipe", basic_pipe=to("a"))}, 0, 3, 4),
    "pipe v2": through({"a": PIPE, "last": node("FromBasicPipe_v2", basic_pipe=to("a"))}, 1, 4, 5),
}


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_keeps_each_things_role(tmp_path, name):
    result = restored(tmp_path, prompt=BUNDLES[name])
    assert essentials(result) == WHOLE
    assert_notes(result, "other noise")


@pytest.mark.parametrize("is_on", [False, True])
def test_a_switch_gives_the_branch_that_ran(tmp_path, is_on):
    def switch(on_false, on_true):
        return node("ComfySwitchNode", switch=to("flag"), on_false=on_false, on_true=on_true)

    graph = SDXL | {
        "flag": node("PrimitiveBoolean", value=is_on),
        "cat": node("PrimitiveStringMultiline", value="a cat"),
        "longer": node("StringConcatenate", string_a=to("cat"), string_b="ink", delimiter=", "),
        "words": switch(to("cat"), to("longer")),
        "model": switch(to("ckpt"), to("ink")),
        "steps": switch(30, 4),
    }
    graph = changed(graph, "sampler", model=to("model"), steps=to("steps"))
    result = restored(tmp_path, prompt=changed(graph, "good", text=to("words")))
    assert essentials(result) == (("a cat, ink" if is_on else "a cat",), *WHOLE[1:])
    assert values(result, "loras", "steps") == (
        ((Lora("here/ink", 0.6),), 4) if is_on else ((), 30)
    )
    assert_notes(result, "other noise")


@pytest.mark.parametrize(
    "graph",
    [
        through({"last": node("Bus", **LOADED)}, 0, 3, 4),
        through({"last": node("Bus", **LOADED)}, 0, 0, 1),
        through(
            {"a": node("Bus", **LOADED), "last": node("FromBasicPipe", basic_pipe=to("a"))}, 0, 3, 4
        ),
        through(
            {
                "dice": node("Dice"),
                "last": node(
                    "ComfySwitchNode", switch=to("dice"), on_true=to("good"), on_false=to("film")
                ),
            },
            *(0, 0, 0),
        ),
    ],
)
def test_nothing_is_read_through_a_node_that_is_not_known(tmp_path, graph):
    result = restored(tmp_path, prompt=graph)
    assert (*essentials(result), result.request.loras) == (("",), "", "here/sdxl-base", ())
    assert values(result, "seed", "steps") == (5, 30)
    for subject in ("The prompt", "The negative prompt", "The model"):
        cause = f"{subject} is left out: it comes from the node {graph['last']['class_type']},"
        assert any(note.startswith(cause) for note in result.notes)


def test_a_node_with_one_input_may_change_it(tmp_path):
    graph = SDXL | {
        "words": node("Translate", text="ein Hund"),
        "swap": node("Opposite", conditioning=to("bad")),
        "sum": node("Doubled", value=10),
        "wider": node("LatentUpscaleBy", samples=to("empty"), scale_by=2),
    }
    graph = changed(
        graph, "sampler", negative=to("swap"), steps=to("sum"), latent_image=to("wider")
    )
    result = restored(tmp_path, prompt=changed(graph, "good", text=to("words")))
    assert values(result, "prompts", "negative_prompt", "steps", "size") == (("",), "", None, None)


def test_one_of_two_samplers_is_not_guessed(tmp_path):
    either = node("Chooser", a=to("sampler"), b=to("unused"))
    result = restored(
        tmp_path, prompt=changed(SDXL | {"either": either}, "decode", samples=to("either"))
    )
    assert values(result, "prompts", "seed") == (("",), None)
    assert any("several samplers" in note for note in result.notes)


DICE = SDXL | {"dice": node("Dice")}
FILM = (Lora("here/film v1.5"),)
MODEL = "juggernautXL.safetensors"


def stack(**rows):
    return DICE | {"ink": node("Lora Loader Stack (rgthree)", model=to("ckpt"), **rows)}


@pytest.mark.parametrize(
    ("loader", "losses"),
    [
        (node("UNETLoader", unet_name=to("dice")), {"model"}),
        (node("Merger", ckpt_name=MODEL, second="other", lora_1_name="None"), {"model"}),
        (node("Merger", ckpt_name=MODEL, lora_1_name="ink.safetensors"), {"model", "loras"}),
        (node("easy fullLoader", ckpt_name=MODEL, model_override=to("dice")), {"model"}),
        (node("Checkpoint Loader with Name (Image Saver)", ckpt_name=MODEL), set()),
        (node("Efficient Loader", ckpt_name=MODEL, lora_name="None", batch_size=1), set()),
        (node("Efficient Loader", ckpt_name=MODEL, lora_stack=to("rows")), {"loras"}),
    ],
)
def test_a_model_is_read_only_from_a_loader_whose_meaning_is_sure(tmp_path, loader, losses):
    rows = node("LoRA Stacker", lora_name_1="ink.safetensors")
    result = restored(tmp_path, prompt=DICE | {"ckpt": loader, "rows": rows})
    assert result.losses.keys() == losses
    assert result.request.model == ("here/sdxl-base" if "model" in losses else "here/juggernautXL")
    assert not any("names no model" in note for note in result.notes)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (changed(DICE, "ink", lora_name=to("dice")), "A LoRA gets its name"),
        (stack(lora_01=to("dice"), strength_01=1), "A LoRA gets its name"),
        (changed(DICE, "ink", strength_model=to("dice")), "'ink.safetensors' gets its weight"),
        (stack(lora_01="ink", strength_01=to("dice")), "'ink' gets its weight"),
    ],
)
def test_a_lora_that_a_node_works_out_is_lost(tmp_path, graph, cause):
    result = restored(tmp_path, prompt=graph)
    assert result.request.loras == FILM
    assert result.losses["loras"].endswith(f"{cause} from the node Dice.")
    assert_notes(result, cause, "other noise")


@pytest.mark.parametrize(("name", "weight"), [(to("dice"), 0), ("None", to("dice"))])
def test_a_lora_that_was_off_is_no_loss(tmp_path, name, weight):
    result = restored(tmp_path, prompt=stack(lora_01=name, strength_01=weight))
    assert (result.request.loras, result.losses) == (FILM, {})


@pytest.mark.parametrize(
    ("kind", "ratio", "swap", "size"),
    [
        ("CR SDXL Aspect Ratio", "custom", "Off", (64, 128)),
        ("CR SDXL Aspect Ratio", "custom", "On", None),
        ("CR SDXL Aspect Ratio", "16:9 landscape 1344x768", "Off", None),
        ("Sizes", "custom", "Off", None),
    ],
)
def test_a_size_that_a_node_may_override_is_left_out(tmp_path, kind, ratio, swap, size):
    empty = node(kind, width=64, height=128, aspect_ratio=ratio, swap_dimensions=swap)
    result = restored(tmp_path, prompt=SDXL | {"empty": empty})
    assert result.request.size == size
    note = [] if size else [f"The size is left out: it comes from the node {kind},"]
    assert_notes(result, *note, "other noise")


def average(share, other="cat"):
    inputs = {"conditioning_to": to("dog"), "conditioning_from": to(other)}
    return node("ConditioningAverage", **inputs, conditioning_to_strength=share)


def concat(first, second):
    return node("ConditioningConcat", conditioning_to=to(first), conditioning_from=to(second))


PETS = {
    **{name: node("CLIPTextEncode", text=f"a {name}") for name in ("dog", "cat")},
    "zero": node("ConditioningZeroOut", conditioning=to("cat")),
    "both": concat("dog", "cat"),
}


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (node("StyledTextEncode", text="a dog", prefix="ink of"), None),
        (node("TranslatedTextEncode", text="ein Hund"), None),
        (node("CLIPTextEncodeFlux", t5xxl="", clip_l=to("dice")), None),
        (node("BNK_CLIPTextEncodeAdvanced", text="a dog", token_normalization="none"), "a dog"),
        (node("smZ CLIPTextEncode", text="a [dog]", text_g="", parser="A1111"), "a [dog]"),
        (node("smZ CLIPTextEncode", text="a dog", text_g="a cat", with_SDXL=True), "a cat"),
        (average(0.0), "a cat"),
        (average(1.0), "a dog"),
        (average(0.5), None),
        (average(to("dice")), None),
        (average(0.5, "dog"), "a dog"),
        (node("ConditioningCombine", conditioning_1=to("dog"), conditioning_2=to("cat")), None),
        (node("ConditioningCombine", conditioning_1=to("zero"), conditioning_2=to("cat")), "a cat"),
        (concat("both", "dog"), "a dog BREAK a cat BREAK a dog"),
        (concat("cat", "both"), "a cat BREAK a dog BREAK a cat"),
        (concat("dog", "dice"), None),
        (concat("dog", "good"), None),
    ],
)
def test_a_prompt_is_restored_whole_or_is_lost(tmp_path, source, prompt):
    result = restored(tmp_path, prompt=DICE | PETS | {"good": source})
    assert result.request.prompts == (prompt or "",)
    assert result.losses.keys() == (set() if prompt else {"prompts"})


def test_flux_gets_joined_prompts_as_one_text(tmp_path):
    graph = changed(
        FLUX | PETS | {"all": concat("text", "cat")}, "guidance", conditioning=to("all")
    )
    result = restored(tmp_path, prompt=graph)
    assert values(result, "prompts", "guidance") == (("a sign [red] a cat",), 2.5)
    assert_notes(result, "one text", "other noise")


def test_a_sampler_that_is_not_known_is_named(tmp_path):
    result = restored(tmp_path, prompt=SDXL | {"sampler": SDXL["sampler"] | {"class_type": "Mine"}})
    assert essentials(result) == WHOLE
    assert_notes(result, "are read: Mine", "other noise")


def test_a_negative_prompt_is_lost_only_if_there_was_one(tmp_path):
    unknown = changed(SDXL | {"dice": node("Dice")}, "sampler", negative=to("dice"))
    assert restored(tmp_path, prompt=unknown).losses.keys() == {"negative_prompt"}
    assert restored(tmp_path, prompt=changed(SDXL, "sampler", negative=None)).losses == {}
