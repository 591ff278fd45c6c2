import pytest

from shardstudio.imaging.metadata.parameters import parameters_text
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.requests.samplers import SAMPLERS
from tests.imaging.metadata.foreign import restored, values
from tests.imaging.metadata.test_metadata import STORED

FLUX, SDXL = (read_record(STORED / f"{kind}-v1.png") for kind in ("flux", "inpaint"))
KLEIN = FLUX | {"run": {"dtypes": dict.fromkeys(("transformer", "text_encoder", "vae"))}}


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (SDXL | {"sampler": "dpm++-2m-karras"}, "Sampler: DPM++ 2M, Schedule type: Karras, CFG"),
        (SDXL | {"sampler": "dpm++-2m"}, "Sampler: DPM++ 2M, Schedule type: Uniform, CFG"),
        (SDXL | {"sampler": "euler-trailing"}, "Sampler: Euler, Schedule type: SGM Uniform, CFG"),
        (SDXL | {"sampler": "default"}, "Steps: 9, CFG scale: 4.5, Seed"),
        (FLUX, "Euler, Schedule type: Simple, CFG scale: 1, Distilled CFG Scale: 4.5, Seed"),
        (SDXL | {"run": FLUX["run"], "sampler": "default"}, "Distilled CFG Scale: 4.5"),
        (KLEIN, "Sampler: Euler, Schedule type: Simple, CFG scale: 4.5, Seed"),
    ],
)
def test_sampler_and_guidance_have_the_names_of_those_tools(record, fields):
    assert fields in parameters_text(record | {"steps": 9, "guidance": 4.5}).splitlines()[-1]


@pytest.mark.parametrize("sampler", ["default", *SAMPLERS])
def test_every_sampler_is_read_back(tmp_path, sampler):
    text = parameters_text(SDXL | {"sampler": sampler})
    assert restored(tmp_path, parameters=text).request.sampler == sampler


def test_no_line_of_a_prompt_passes_for_another_part(tmp_path):
    prompt = "Negative prompt: a sign\n \tNegative\0 prompt: b\nSteps: 3, Seed: 4, Size: 1x1"
    text = parameters_text(SDXL | {"prompt": prompt, "negative_prompt": f"blur\n{prompt}"})
    labels = [line.strip().partition(":")[0] for line in text.split("\n")]
    assert (labels.count("Negative prompt"), labels.count("Steps")) == (1, 1)
    same = "Negative prompt : a sign\nNegative prompt : b\nSteps : 3, Seed: 4, Size: 1x1"
    result = restored(tmp_path, parameters=text)
    assert values(result, "prompts", "negative_prompt") == ((same,), f"blur\n{same}")


@pytest.mark.parametrize(
    ("record", "written"),
    [
        (SDXL, r"\(a:2\) \[b\] c\\ break d and e"),
        (SDXL | {"emphasis": True}, r"(a:2) [b] c\ BREAK d and e"),
        (SDXL | {"emphasis": True, "run": FLUX["run"]}, r"\(a:2\) \[b\] c\\ break d and e"),
    ],
)
def test_what_was_plain_text_stays_plain_text(record, written):
    prompt = r"(a:2) [b] c\ BREAK d AND e"
    text = parameters_text(record | {"prompt": prompt, "negative_prompt": prompt})
    assert text.splitlines()[:2] == [written, f"Negative prompt: {written}"]


def test_a_tag_names_the_file_or_the_repository():
    names = "styles/ink.v2.safetensors", "b.sft", "someone/FLUX.1-Turbo", "a:b.safetensors"
    record = FLUX | {"prompt": "x", "loras": [{"name": name, "weight": 0.5} for name in names]}
    assert parameters_text(record).splitlines()[0] == (
        "x <lora:ink.v2:0.5> <lora:b:0.5> <lora:FLUX.1-Turbo:0.5> <lora:a_b:0.5>"
    )
