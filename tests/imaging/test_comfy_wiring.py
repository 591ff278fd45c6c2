"""Settings are followed through the nodes that are known, and through no other."""

import pytest

from app.requests import Lora
from tests.imaging.foreign import assert_notes, restored, values
from tests.imaging.test_comfy import PROMPTS, SDXL, changed, node, to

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
    assert_notes(result, "text alone", "other noise")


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
    assert_notes(result, "text alone", "other noise")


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
    assert (*essentials(result), result.request.loras) == (("",), "", None, ())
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
