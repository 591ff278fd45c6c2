"""From an endpoint's arguments to a request, without a server."""

from pathlib import Path

import pytest

from shardstudio import pipelines
from shardstudio.errors import BadInput
from shardstudio.requests.tasks import Control, DrawRequest, EditRequest, InpaintRequest, Lora
from shardstudio_ui.api.arguments import arguments_of, fields_of

A, B = {"path": "a.png"}, {"path": "b.png"}


def called(task, **given):
    """As a client calls it: with the default for each argument that is not given."""
    return task(**fields_of(task, {a.name: a.default for a in arguments_of(task)} | given))


def test_flux_has_a_control_only_if_an_argument_asks_for_one():
    assert called(DrawRequest, prompt="a cat") == DrawRequest(prompts=("a cat",))
    assert called(DrawRequest, image=A, controlnet="none").controls == ()
    with pytest.raises(BadInput, match=r"^The control picture is missing"):
        called(DrawRequest, preprocess="depth")


def test_a_second_control_shares_the_first_picture_unless_it_has_its_own():
    first = Control(image=Path("a.png"), scale=0.5)
    assert called(
        DrawRequest, image=A, control_scale=0.5, second_control={"preprocess": "gray"}
    ).controls == (first, Control(image=Path("a.png"), preprocess="gray"))
    assert called(DrawRequest, image=A, control_scale=0.5, second_image=B).controls == (
        first,
        Control(image=Path("b.png")),
    )


def test_a_second_control_cannot_name_a_file_on_the_server():
    with pytest.raises(BadInput, match="second_control must be an object with any of controlnet"):
        called(DrawRequest, image=A, second_control={"image": "b.png"})


def test_edit_takes_the_pictures_that_are_given_in_their_order():
    assert called(EditRequest, third_image=A, image=B).images == (Path("b.png"), Path("a.png"))


def test_empty_text_is_left_out_and_the_rest_is_parsed():
    request = called(
        InpaintRequest, image=A, outpaint=[0, 0, 8, 0], model="", size="64x32", loras={"a": 0.5}
    )
    assert request == InpaintRequest(
        image=Path("a.png"), outpaint=(0, 0, 8, 0), size=(64, 32), loras=(Lora("a", 0.5),)
    )


@pytest.mark.parametrize("task", pipelines.tasks().values())
def test_a_wrong_type_in_any_argument_is_refused_by_name(task):
    wrong = {"Textbox": [5, True, ["a"]], "Number": ["3", True, ""], "Checkbox": ["false", 0]}
    wrong["JSON"] = [5, "a", False]
    pictures = {"image": A, "mask": A, "init_image": A}
    for argument in arguments_of(task):
        for value in wrong.get(argument.component.__name__, ()):
            with pytest.raises(BadInput, match=argument.name.replace("_", "[ _]")):
                called(task, **pictures, **{argument.name: value})
