"""Folders, masks matched by name, and sweeps, before any model is involved."""

from pathlib import Path

import pytest
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.imaging.grid import grid
from shardstudio.requests.batches.sources import Many, batch_of, one_or_many
from shardstudio.requests.tasks import DrawRequest, EditRequest, InpaintRequest


def many(names, folder="photos"):
    return Many(Path(folder, name) for name in names.split("|"))


def pairs(batch):
    return [tuple(file.name for file in source.values()) for source in batch.sources]


@pytest.mark.parametrize(
    "mask",
    [
        "é1.png",
        "É1.PNG",
        "e\u03011.png",
        "é1-mask.png",
        "é1_Mask.webp",
        "mask_é1.png",
        "é1.jpg.png",
    ],
)
def test_a_mask_is_found_as_people_name_it(mask):
    fields = {"image": many("é10.jpg|é1.jpg"), "mask": many(f"é10.png|{mask}|spare.png", "masks")}
    assert pairs(batch_of(InpaintRequest, fields)) == [("é1.jpg", mask), ("é10.jpg", "é10.png")]


@pytest.mark.parametrize("is_given_twice", [False, True])
def test_masks_may_lie_among_their_pictures_and_other_files(is_given_twice):
    files = many("10.jpg|10-mask.png|2.HEIC|2_mask.png|._2.HEIC|.DS_Store|2.txt|Thumbs.db")
    batch = batch_of(InpaintRequest, {"image": files, "mask": files if is_given_twice else None})
    assert pairs(batch) == [("2.HEIC", "2_mask.png"), ("10.jpg", "10-mask.png")]
    assert batch.notices == ("Left out, as they are not named as pictures: '2.txt', 'Thumbs.db'.",)


def test_a_lone_file_serves_every_source_and_is_not_one():
    batch = batch_of(
        InpaintRequest, {"image": many("a.jpg|b.jpg|m.png"), "mask": Path("photos/m.png")}
    )
    assert [
        (batch.variant(n).image.name, batch.variant(n).mask.name) for n in range(batch.variants)
    ] == [
        ("a.jpg", "m.png"),
        ("b.jpg", "m.png"),
    ]
    edits = batch_of(EditRequest, {"images": [Path("room.png"), many("lamp.png|vase.png")]})
    assert [image.name for image in edits.variant(1).images] == ["room.png", "vase.png"]
    assert edits.source_of(1).name == "vase.png"


@pytest.mark.parametrize(
    ("image", "mask", "words"),
    [
        ("a.jpg|b.jpg|c.jpg", "a.png", "no mask for 'b.jpg', 'c.jpg'. Name it as 'b.png'"),
        ("a.jpg|a-mask.png|b.jpg", None, "no mask for 'b.jpg'"),
        ("a.jpg", "a.png|a-mask.png", "could each be the mask of 'a.jpg'"),
        ("a.txt|b.psd", None, "no picture among 'a.txt', 'b.psd'"),
        ("a.jpg|b.jpg", None, "mask is missing"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(image, mask, words):
    with pytest.raises(BadInput, match=words):
        batch_of(InpaintRequest, {"image": many(image), "mask": mask and many(mask, "masks")})


def test_a_lone_picture_gets_its_own_mask_or_else_each_of_them():
    masks = many("a.png|b.png", "masks")
    own, other = (
        batch_of(InpaintRequest, {"image": Path(n), "mask": masks}) for n in ("a.jpg", "c")
    )
    assert (pairs(own), own.notices) == ([("a.jpg", "a.png")], ())
    assert (pairs(other), "each of them" in other.notices[0]) == ([("a.png",), ("b.png",)], True)


def test_a_glob_of_masks_that_also_catches_a_picture_drops_none():
    fields = {"image": many("a.jpg|a.png|b.png|b-mask.png"), "mask": many("a.png|b.png|b-mask.png")}
    assert pairs(batch_of(InpaintRequest, fields)) == [("a.jpg", "a.png"), ("b.png", "b-mask.png")]


def test_files_for_a_control_that_is_left_out_go_to_no_other():
    controls = [{"image": many("a.png|b.png"), "controlnet": "none"}, {"image": Path("c.png")}]
    with pytest.raises(BadInput, match="has no ControlNet"):
        batch_of(DrawRequest, {"controls": controls})


def test_a_folder_stands_for_its_own_files(tmp_path):
    (tmp_path / "inner").mkdir()
    with pytest.raises(BadInput, match="has no files"):
        one_or_many([tmp_path])
    for name in ("a.png", "inner/b.png"):
        (tmp_path / name).touch()
    assert one_or_many([tmp_path / "a.png"]) == tmp_path / "a.png"
    assert one_or_many([tmp_path, tmp_path / "a.png"]) == Many([tmp_path / "a.png"])


@pytest.mark.parametrize(
    ("sweeps", "words"),
    [
        (["steps"], "has no values"),
        (["model=a,b"], "'model' cannot be swept. Use one of lora-weight, size, steps"),
        (["steps=1,two"], "has 'two'. Use a whole number from 1 to 1000"),
        (["steps=,"], "has 0 values"),
        (["guidance=0,5, 0,7"], "write decimals with a point"),
        (["steps=1", "steps=2"], "two different ones"),
        (["steps=1", "seed=2", "guidance=3"], "one setting, or two"),
        (["control-scale=0.5,1"], "needs a control"),
    ],
)
def test_a_wrong_sweep_is_refused(sweeps, words):
    with pytest.raises(BadInput, match=words):
        batch_of(DrawRequest, {}, sweeps)


def test_each_cell_of_a_grid_is_what_its_labels_say():
    fields = {"controls": [{"image": many("a.png|b.png")}], "prompts": ["x", "y"], "count": 2}
    batch = batch_of(DrawRequest, fields | {"seed": 5}, ["Steps = 1, 2,3,", "control-scale=.5,1"])
    layouts = [batch.grid(source) for source in range(batch.grids)]
    assert sorted(n for layout in layouts for n in layout.cells.values()) == list(range(48))
    for name, layout in zip(("a.png", "b.png"), layouts, strict=True):
        for (row, column), number in layout.cells.items():
            variant, prompt, _ = batch.position(number)
            request = batch.variant(variant)
            (control,) = request.controls
            assert (control.image.name, layout.columns[column]) == (name, f"steps {request.steps}")
            said = (
                f"control scale {control.scale:g}\nprompt {prompt + 1}\nseed {batch.seed(number)}"
            )
            assert layout.rows[row] == said


def test_a_grid_has_its_pictures_in_order_and_a_gap_for_a_missing_one(tmp_path):
    colours = {(0, 0): (255, 0, 0), (0, 1): (0, 255, 0), (1, 0): (0, 0, 255)}
    cells = {place: tmp_path / f"{place}.png" for place in colours}
    for place, colour in colours.items():
        Image.new("RGB", (200, 100), colour).save(cells[place])
    sheet = grid(["one", "two"], ["a", "b"], cells)
    middles = [(sheet.width - x, sheet.height - y) for y in (160, 60) for x in (310, 110)]
    assert [sheet.getpixel(point) for point in middles] == [*colours.values(), (255, 255, 255)]
    for label in (
        (sheet.width - 200, 0, sheet.width, 24),
        (0, sheet.height - 100, 20, sheet.height),
    ):
        assert sheet.crop(label).convert("L").getextrema()[0] < 128
