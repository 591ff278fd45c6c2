"""The demo models draw what they are asked to, through the sharded app."""

from PIL import Image

from shardstudio.events import Progress
from shardstudio.requests.tasks import Control, DrawRequest, EditRequest, InpaintRequest
from tests.jobs import pictures
from training import edits, scenes, scoring


def test_flux_follows_the_edges_and_the_colours(engines):
    engine = engines(3, settings={"demo": True})
    for scene in scenes.unseen_scenes(4):
        request = DrawRequest(
            prompts=(scene.prompt,),
            seed=0,
            controls=(Control(image=Image.fromarray(scene.picture)),),
        )
        drawn = pictures(engine.submit(request))[0].astype("uint8")
        assert scoring.shape_iou(drawn, scene) > 0.8
        assert scoring.has_colour(drawn, scene)


def test_inpainting_fills_the_mask_and_nothing_else(engines):
    engine = engines(3, settings={"demo": True})
    for task in scenes.unseen_repaints(4):
        image, mask = Image.fromarray(task.picture), Image.fromarray(scenes.mask_picture(task.mask))
        drawn = pictures(
            engine.submit(InpaintRequest(prompts=(task.prompt,), seed=0, image=image, mask=mask))
        )[0]
        assert scoring.is_repainted(drawn.astype("uint8"), task)
        assert scoring.change_outside(drawn.astype("uint8"), task) == 0


def test_the_editor_follows_an_instruction_and_keeps_the_rest(engines):
    engine = engines(3, settings={"demo": True})
    for task in edits.unseen_edits(4):
        request = EditRequest(
            prompts=(task.prompt,), seed=0, images=(Image.fromarray(task.picture),)
        )
        assert scoring.is_edited(pictures(engine.submit(request))[0].astype("uint8"), task)


def test_a_preview_already_has_the_colours(engines):
    scene = scenes.unseen_scenes(1)[0]
    request = DrawRequest(
        prompts=(scene.prompt,), seed=0, controls=(Control(image=Image.fromarray(scene.picture)),)
    )
    events = engines(settings={"demo": True}).submit(request, previews=True).events()
    preview = next(
        event.preview for event in events if isinstance(event, Progress) and event.preview
    )
    assert scoring.has_background(preview.resize((64, 64)), scene)
