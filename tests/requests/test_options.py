"""An option's field is its only declaration."""

import argparse

import numpy as np
import pytest

from shardstudio import pipelines
from shardstudio.cli.main import parser
from shardstudio.cli.request_flags import request_values
from shardstudio.errors import BadInput
from shardstudio.pipelines.records import request_records
from shardstudio.requests.tasks import Control, DrawRequest, EditRequest, InpaintRequest, Lora

MASKED = {"image": "a.png", "mask": "b.png"}


@pytest.mark.parametrize(
    ("task", "values", "message"),
    [
        (InpaintRequest, MASKED | {"whole": "false"}, "whole is 'false'. Use true or false."),
        (InpaintRequest, MASKED | {"invert": 1}, "invert is 1. Use true or false."),
        (InpaintRequest, MASKED | {"grow": 1.5}, "grow is 1.5. Use a whole number from 0 to 1024."),
        (InpaintRequest, MASKED | {"outpaint": [1]}, "outpaint is [1]. Use four numbers"),
        (InpaintRequest, MASKED | {"outpaint": [0, -1, 0, 0]}, "outpaint top is -1. Use a whole"),
        (InpaintRequest, MASKED | {"sampler": "lms"}, "The sampler 'lms' is unknown. Use one"),
        (InpaintRequest, {"mask": "b.png"}, "The picture is missing. Add the picture to repaint."),
        (InpaintRequest, MASKED | {"image": 3}, "image is 3. Use a picture file."),
        (DrawRequest, {"steps": True}, "steps is True. Use a whole number from 1 to 1000."),
        (DrawRequest, {"steps": "4"}, "steps is '4'. Use a whole number"),
        (DrawRequest, {"steps": 10**400}, "steps is 1000000"),
        (DrawRequest, {"guidance": 10**400}, "guidance is 1000000"),
        (DrawRequest, {"guidance": float("nan")}, "guidance is nan. Use a number from 0 to 50."),
        (DrawRequest, {"size": (8, 64)}, "size width is 8. Use a whole number from 16 to 16384."),
        (DrawRequest, {"size": 512}, "size is 512. Use WIDTHxHEIGHT."),
        (DrawRequest, {"prompts": "cat"}, "prompts is 'cat'. Use a list of at least one prompt."),
        (DrawRequest, {"prompts": ["\udcff"]}, "prompt is '\\udcff'. Use text, in UTF-8."),
        (DrawRequest, {"model": 3}, "model is 3. Use text"),
        (DrawRequest, {"loras": {"a": "x"}}, "LoRA weight is 'x'. Use a number from -4 to 4."),
        (DrawRequest, {"loras": "a"}, "loras is 'a'. Use a map of names to weights"),
        (DrawRequest, {"strength": 0.5}, "Strength is how much of an init image to redraw"),
        (DrawRequest, {"controls": [{}]}, "The control picture is missing."),
        (DrawRequest, {"controls": [{"image": "a", "x": 1}]}, "The name 'x' is not a control"),
        (DrawRequest, {"controls": [{"image": "a"}] * 3}, "There are 3 controls. Use at most 2."),
        (EditRequest, {"images": ["a"] * 4}, "There are 4 images. Use at most 3."),
    ],
)
def test_a_wrong_value_gets_a_message_that_names_its_field(task, values, message):
    with pytest.raises(BadInput) as refusal:
        task(**values)
    assert str(refusal.value)[0].isupper()
    assert str(refusal.value).removeprefix("The value of ").startswith(message)


def test_numbers_become_the_plain_ones_that_diffusers_insists_on():
    control = Control(image="a.png", mode=np.int64(2), scale=np.float32(0.5), canny_low=3.0)
    assert [type(n) for n in (control.mode, control.scale, control.canny_low)] == [int, float, int]


def test_flags_give_the_fields():
    flags = "generate flux --prompt p --size 64x32 --lora a:0.5 --image i --control-scale 1 "
    values = request_values(parser().parse_args(f"{flags} --control-scale 0".split()))
    assert DrawRequest(**values) == DrawRequest(
        prompts=("p",),
        size=(64, 32),
        loras=(Lora("a", 0.5),),
        controls=(Control(image="i", scale=1), Control(image="i", scale=0)),
    )
    values = request_values(parser().parse_args(["generate", "edit", "--image=a", "--image=b"]))
    assert EditRequest(**values) == EditRequest(images=("a", "b"))


def actions(command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from actions(subcommand)
        else:
            yield action


def test_every_flag_has_help():
    found = list(actions(parser()))
    assert "--feather" in {flag for action in found for flag in action.option_strings}
    assert [action.option_strings for action in found if not action.help] == []


@pytest.mark.parametrize("task", pipelines.tasks())
def test_a_key_that_an_old_png_lacks_takes_its_default(task):
    request = request_records.request_of({"pipeline": task, "steps": 3})
    assert (request.kind, request.steps, request.loras, request.size) == (task, 3, (), None)


def test_a_record_cannot_name_a_file_and_a_damaged_one_is_refused():
    record = {"pipeline": "flux", "init_image": "/etc/passwd", "controls": [{"image": "/etc"}]}
    request = request_records.request_of(record)
    assert (request.init_image, request.controls[0].image.size) == (None, (1, 1))
    for damage in ({"loras": [1]}, {"controls": 3}, {"steps": "many"}, {"pipeline": "video"}):
        with pytest.raises(BadInput):
            request_records.request_of(record | damage)


def test_a_word_may_be_in_any_case():
    control = {"image": "a.png", "preprocess": "Canny"}
    request = DrawRequest(fit="Crop", controls=[control, control | {"controlnet": "None"}])
    assert (request.fit, [own.preprocess for own in request.controls]) == ("crop", ["canny"])
