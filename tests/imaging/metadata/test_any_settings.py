"""Whatever a picture's settings or a prompt hold, they give a result or one of our own errors."""

import contextlib
import math

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata import invoke
from shardstudio.pipelines.records.restoring import restore
from shardstudio.requests.prompts import emphasis
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.tasks import Lora
from tests.imaging.metadata.foreign import find, png
from tests.imaging.metadata.test_comfy import FLUX, JUNK, SDXL, node
from tests.imaging.metadata.test_other_tools import FORGE, INVOKE, LAYOUTS, saved

quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
PROMPTS = st.lists(
    st.sampled_from(
        [
            *"()[]<>:\\|+-., \n\0a1",
            "<lora:",
            "<LyCo:",
            "te=",
            "BREAK",
            ":1.2)",
            ":" + "9" * 400 + ")",
        ]
    )
    | st.characters(),
    max_size=25,
).map("".join)


def check(path):
    with contextlib.suppress(BadInput):
        notes = restore(path, find).notes
        assert all(note.isprintable() and len(note) < 1000 for note in notes)


ROUTING = {
    "ComfySwitchNode": ("switch", "on_true", "on_false"),
    "Context (rgthree)": ("base_ctx", "model", "positive", "negative"),
    "Context Switch (rgthree)": ("ctx_01", "ctx_02"),
    "Any Switch (rgthree)": ("any_01", "any_02"),
    "FromBasicPipe": ("basic_pipe",),
    "StringConcatenate": ("string_a", "delimiter", "string_b"),
    "ConditioningConcat": ("conditioning_to", "conditioning_from"),
    "ConditioningAverage": ("conditioning_to", "conditioning_from", "conditioning_to_strength"),
    "LoraLoader": ("model", "lora_name", "strength_model", "lora_stack"),
    "Reroute": ("",),
    "KSampler": ("model", "latent_image"),
}


@quick
@given(st.sampled_from([FLUX, SDXL]), st.data())
def test_any_wiring_of_a_graph(tmp_path, graph, data):
    graph = {key: node(entry["class_type"], **entry["inputs"]) for key, entry in graph.items()}
    places = [(key, name) for key, entry in graph.items() for name in entry["inputs"]]
    own = st.tuples(st.sampled_from("abcd"), st.sampled_from([0, 0, 0, 1, 4, -1, 99]))
    links = own | st.tuples(st.sampled_from(list(graph)), st.just(0))
    for key in "abcd":
        kind = data.draw(st.sampled_from(list(ROUTING)))
        graph[key] = node(kind, **{name: data.draw(links | JUNK) for name in ROUTING[kind]})
    for key, name in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=6)):
        graph[key]["inputs"][name] = data.draw(own)
    check(png(tmp_path / "a.png", prompt=graph))


@pytest.mark.parametrize("kind", ROUTING)
def test_a_very_long_chain_ends(tmp_path, kind):
    def link(number):
        inputs = dict.fromkeys(ROUTING[kind], (str(number + 1), 0))
        return node(kind, **inputs | ({"switch": True} if "switch" in inputs else {}))

    graph = {str(number): link(number) for number in range(1500)}
    graph |= SDXL | {"good": node("CLIPTextEncode", text=["0", 0])}
    assert restore(png(tmp_path / "a.png", prompt=graph), find).request.seed == 5


@quick
@given(st.dictionaries(st.sampled_from([*INVOKE, "guidance"]), JUNK | PROMPTS, max_size=4))
def test_any_fields_of_invokeai(tmp_path, fields):
    check(png(tmp_path / "a.png", invokeai_metadata=INVOKE | fields))


@quick
@given(st.lists(PROMPTS | st.sampled_from(FORGE.replace(", ", ",\0 ").split("\0"))).map("".join))
def test_any_text_of_forge(tmp_path, text):
    check(png(tmp_path / "a.png", parameters=text.encode(errors="replace").decode()))


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png"])
@quick
@given(st.data())
def test_any_damage_to_a_pictures_bytes(tmp_path, suffix, data):
    path = tmp_path / f"a.{suffix}"
    png(path, parameters=FORGE) if suffix == "png" else saved(path, LAYOUTS["forge"])
    content = bytearray(path.read_bytes())
    places = st.integers(0, len(content) - 1)
    for place, value in data.draw(st.dictionaries(places, st.integers(0, 255), max_size=4)).items():
        content[place] = value
    path.write_bytes(content[: data.draw(st.none() | places)])
    check(path)


@quick
@given(PROMPTS)
@example(f"(a:{'9' * 400})")
def test_any_prompt(prompt):
    words, tags = split_tags(prompt)
    assert tags or words == prompt
    with contextlib.suppress(BadInput):
        parts = emphasis.parse(prompt)
        assert parts and all(math.isfinite(run.weight) for part in parts for run in part)
    with contextlib.suppress(BadInput):
        assert abs(Lora.parse(prompt).weight) <= 4


@quick
@given(PROMPTS.filter(lambda text: text.strip() and "BREAK" not in text))
def test_an_escaped_prompt_is_read_as_its_own_words(prompt):
    assert emphasis.parse(emphasis.literal(prompt)) == [[emphasis.Run(prompt, 1.0)]]


@pytest.mark.parametrize("piece", ["(", ")", "a", "+", "a+", ")1", ")."])
def test_a_long_prompt_of_invokeai_is_read(piece):
    found = invoke.read_metadata(f'{{"positive_prompt": "{piece * 100_000}x"}}')
    assert found.prompt.endswith("x")
