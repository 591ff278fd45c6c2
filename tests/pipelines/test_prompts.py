"""Emphasis, long prompts and LoRA tags."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput, ModelError
from shardstudio.events import Notice, Saved
from shardstudio.families.sdxl.runtime import clip_prompts
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.pipeline import no_map
from shardstudio.requests.prompts import emphasis
from shardstudio.requests.prompts.prompt_tags import split_tags
from shardstudio.requests.tasks import Lora
from shardstudio.settings import ASSETS, Settings
from tests import jobs, tiny
from tests.engine.test_pictures import with_loras


@pytest.mark.parametrize(
    ("prompt", "parts"),
    [
        ("a (red:1.3) cat", [[("a ", 1), ("red", 1.3), (" cat", 1)]]),
        ("((a)) [b]", [[("a", 1.21), (" ", 1), ("b", 0.909)]]),
        ("(a (b: .5 ) c:2)", [[("a ", 2), ("b", 1), (" c", 2)]]),
        (r"\(a\) \\ b:1.2) c]", [[(r"(a) \ b:1.2) c]", 1)]]),
        ("a (b", [[("a ", 1), ("b", 1.1)]]),
        ("(a BREAK b:-1) BREAKFAST", [[("a ", -1)], [(" b", -1), (" BREAKFAST", 1)]]),
        ("BREAK BREAK", [[("", 1)]]),
    ],
)
def test_emphasis_is_read_as_the_other_tools_read_it(prompt, parts):
    parsed = emphasis.parse(prompt)
    assert [[(run.text, round(run.weight, 3)) for run in part] for part in parsed] == parts


@given(st.lists(st.sampled_from([*"()[]\\: a1.\n", "BREAK", ":1.5)"])).map("".join))
def test_without_emphasis_every_character_is_a_plain_one(prompt):
    plain = prompt.replace("BREAK", "break") if prompt.strip() else ""
    assert emphasis.parse(emphasis.literal(prompt)) == [[(plain, 1.0)]]


@pytest.mark.parametrize(
    ("values", "weight"),
    [("", ""), (":0.6", "0.6"), (":0:0.8", "0.8"), (":unet=0.8", "0.8"), (":te=0.3:dyn=8", "0.3")],
)
def test_a_tags_weight_is_the_denoisers(values, weight):
    prompt, (tag,) = split_tags(f"a <lora:ink{values}> cat")
    assert (prompt, tag.name, tag.weight) == ("a cat", "ink", weight)


def test_a_full_window_ends_at_a_comma_that_is_near():
    tokenizer = type(tiny.clip_tokenizer()).from_pretrained(
        ASSETS / "tokenizers/clip", model_max_length=77
    )

    def lengths(prompt):
        return [len(window) for window in clip_prompts.windows(tokenizer, emphasis.parse(prompt))]

    assert lengths("cat " * 75) == [75]
    assert lengths("cat " * 60 + ", " + "dog " * 30) == [61, 30]
    assert lengths("cat " * 40 + ", " + "dog " * 50 + "BREAK cow") == [75, 16, 1]


def embedded(pipe, parts, negative):
    """diffusers' own embeddings of each part, side by side."""
    own = [pipe.encode_prompt(part)[0] for part in parts]
    against = [pipe.encode_prompt(part)[0] for part in [negative, *[""] * len(parts)][: len(parts)]]
    return {
        "prompt": None,
        "prompt_embeds": torch.cat(own, dim=1),
        "negative_prompt_embeds": torch.cat(against, dim=1) * bool(negative),
        "pooled_prompt_embeds": pipe.encode_prompt(parts[0])[2],
        "negative_pooled_prompt_embeds": pipe.encode_prompt(negative)[2] * bool(negative),
    }


def test_sdxl_reads_weights_breaks_and_prompts_of_any_length(engines):
    pipe, engine = tiny.inpaint(), engines()

    def drawn(prompt, **options):
        job = engine.submit(jobs.inpaint(prompts=(prompt,), **options))
        events = list(job.events())
        (saved,) = (event for event in events if isinstance(event, Saved))
        return jobs.pixels(saved.path), " ".join(e.text for e in events if isinstance(e, Notice))

    def assert_is(made, embeddings):
        assert jobs.difference(made, jobs.stock(pipe, **embeddings)) <= 1
        assert jobs.difference(made, jobs.stock(pipe)) > 1

    made, notices = drawn("abcdefg hijklmn opq")  # a letter is a token, and 14 fill a window
    assert_is(made, embedded(pipe, ["abcdefg hijklmn", "opq"], ""))
    assert "cut short" not in notices
    made, _ = drawn("a cat BREAK dog", negative_prompt="fog")
    assert_is(made, embedded(pipe, ["a cat", "dog"], "fog"))

    weighted, empty = embedded(pipe, ["a cat"], ""), pipe.encode_prompt("")[0]
    states = weighted["prompt_embeds"]
    states[:, 2:5] = empty[:, 2:5] + 9 * (states - empty)[:, 2:5]
    made, notices = drawn("a (cat:9)")
    assert_is(made, weighted)
    assert "plain text" not in notices
    made, notices = drawn("a (cat:9)", emphasis=False)
    assert_is(made, {"prompt": "a (cat:9)"})
    assert "(cat:9) in the prompt is read as plain text. Switch emphasis on" in notices


def test_each_prompt_of_a_list_gets_the_loras_of_its_tags(engines):
    prompts = "a <lora:flux-lora-1:0.5> cat", "a cat", "<lyco:FLUX-LORA-1>a cat"
    events = list(engines().submit(jobs.flux(prompts=prompts)).events())
    saved = sorted((e for e in events if isinstance(e, Saved)), key=lambda e: e.picture)
    pipes = with_loras("flux", (0.5,))[0], tiny.flux(), with_loras("flux", (1.0,))[0]
    for event, pipe, weights in zip(saved, pipes, ([0.5], [], [1.0]), strict=True):
        assert jobs.difference(jobs.pixels(event.path), jobs.stock(pipe)) <= 1
        record = read_record(event.path)
        assert (record["prompt"], [lora["weight"] for lora in record["loras"]]) == (
            "a cat",
            weights,
        )


@pytest.mark.parametrize(
    ("tag", "words"),
    [
        ("<lora:flux-lora-1:weight=0.5>", "'weight=0.5' is not a number"),
        ("<lora:flux-lora-1:0.5", "cannot be read"),
        ("< lora :flux-lora-1>", "cannot be read"),
        ("<lora\uff1aflux-lora-1>", "cannot be read"),
    ],
)
def test_a_tag_that_is_not_well_formed_is_refused(models, tag, words):
    resolver = Resolver(Settings(models_dir=models), virtual=True)
    with pytest.raises(BadInput, match=words):
        resolver.resolve(jobs.flux(prompts=(f"a cat {tag}",)), True, no_map)


def test_a_lora_name_too_long_for_a_file_is_not_found(models):
    resolver = Resolver(Settings(models_dir=models), virtual=True)
    with pytest.raises(ModelError, match="was not found"):
        resolver.resolve(jobs.flux(loras=(Lora("x" * 300),)), True, no_map)
    assert resolver.library.public_name("x" * 300) == "x" * 300


def test_a_visitors_tag_reaches_only_what_is_offered(models):
    offer = "flux", "plain", "flux-lora-1.safetensors"
    resolver = Resolver(Settings(models_dir=models, offer=offer), virtual=True)

    def loras(prompt, owner=False, **options):
        request = jobs.flux(prompts=(prompt,), **options)
        resolved = resolver.resolve(request, owner, no_map)
        return [(resolver.library.public_name(o.source), o.weight) for o in resolved.inputs.loras]

    assert loras("<lora:flux-lora-2>", owner=True) == [("flux-lora-2.safetensors", 1)]
    for name in ("flux-lora-2", f"{models}/flux-lora-2.safetensors"):
        with pytest.raises(BadInput, match="names no file that is on offer"):
            loras(f"<lora:{name}>")
    assert loras("<lora:flux-lora-1:0.3>", loras=(Lora(offer[2]),)) == [(offer[2], 0.3)]
    for tag, words in (("x", "weight 'x' is not a number"), ("9", "from -4 to 4"), ("nan", "-4")):
        with pytest.raises(BadInput, match=words):
            loras(f"<lora:flux-lora-1:{tag}>")
