"""Scores the exported models on unseen scenes, through the stock pipelines."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from diffusers import (
    FluxControlNetModel,
    FluxControlNetPipeline,
    FluxKontextPipeline,
    StableDiffusionXLInpaintPipeline,
)
from PIL import Image

from training import edits, scenes, scoring
from training.scenes import SIZE, Picture

FLUX_SETTINGS = {
    "num_inference_steps": 8,
    "guidance_scale": 3.5,
    "controlnet_conditioning_scale": 0.8,
}
INPAINT_SETTINGS = {"num_inference_steps": 8, "guidance_scale": 1.5, "strength": 1.0}
EDIT_SETTINGS = {"num_inference_steps": 8, "guidance_scale": 2.5}


def score_flux(demo: Path, sheet: Path, **overrides: float) -> dict[str, float]:
    controlnet = FluxControlNetModel.from_pretrained(demo / "controlnet")
    pipeline = FluxControlNetPipeline.from_pretrained(demo / "flux", controlnet=controlnet)
    pipeline.set_progress_bar_config(disable=True)
    results = []
    for seed, scene in enumerate(scenes.unseen_scenes()):
        output = pipeline(
            scene.prompt,
            control_image=Image.fromarray(scenes.edge_map(scene.picture)),
            height=SIZE,
            width=SIZE,
            max_sequence_length=pipeline.tokenizer_2.model_max_length,
            generator=torch.Generator().manual_seed(seed),
            **FLUX_SETTINGS | overrides,
        )
        results.append((np.asarray(output.images[0]), scene))
    _save_sheet(sheet, [(scene.picture, drawn) for drawn, scene in results])
    return {
        "mean IoU": mean(scoring.shape_iou(*result) for result in results),
        "shape colour": mean(scoring.has_colour(*result) for result in results),
        "background colour": mean(scoring.has_background(*result) for result in results),
    }


def score_inpaint(demo: Path, sheet: Path, **overrides: float) -> dict[str, float]:
    pipeline = StableDiffusionXLInpaintPipeline.from_pretrained(
        demo / "inpaint", add_watermarker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    results = []
    for seed, task in enumerate(scenes.unseen_repaints()):
        output = pipeline(
            task.prompt,
            image=Image.fromarray(task.picture),
            mask_image=Image.fromarray(scenes.mask_picture(task.mask)),
            height=SIZE,
            width=SIZE,
            generator=torch.Generator().manual_seed(seed),
            **INPAINT_SETTINGS | overrides,
        )
        results.append((np.asarray(output.images[0]), task))
    _save_sheet(sheet, [(task.solved, drawn) for drawn, task in results])
    return {
        "inpainted colour": mean(scoring.is_repainted(*result) for result in results),
        "change outside the mask": mean(scoring.change_outside(*result) for result in results),
    }


def score_edit(demo: Path, sheet: Path, count: int = 200, **overrides: float) -> dict[str, float]:
    pipeline = FluxKontextPipeline.from_pretrained(demo / "edit")
    pipeline.set_progress_bar_config(disable=True)
    tasks, drawn = edits.unseen_edits(count), []
    for seed, task in enumerate(tasks):
        output = pipeline(
            image=Image.fromarray(task.picture),
            prompt=task.prompt,
            height=SIZE,
            width=SIZE,
            # Without these two the pipeline enlarges both pictures to about a megapixel.
            max_area=SIZE * SIZE,
            _auto_resize=False,
            max_sequence_length=pipeline.tokenizer_2.model_max_length,
            generator=torch.Generator().manual_seed(seed),
            **EDIT_SETTINGS | overrides,
        )
        drawn.append(np.asarray(output.images[0]))
    _save_sheet(sheet, list(zip([task.solved for task in tasks], drawn, strict=True)))
    candidates = {
        "editor": drawn,
        "unedited": [task.picture for task in tasks],
        "every shape painted": [replace(task, subject="shapes").solved for task in tasks],
    }
    measures: dict[str, Callable[[Picture, edits.Edit], float]] = {
        "named area recoloured": scoring.is_recoloured,
        "the rest kept": scoring.keeps_the_rest,
        "both": scoring.is_edited,
        "named pixels recoloured": scoring.recoloured_share,
        "change outside the area": scoring.change_outside,
    }
    return {
        f"{candidate}, {name}": mean(map(measure, pictures, tasks))
        for candidate, pictures in candidates.items()
        for name, measure in measures.items()
    }


def _save_sheet(path: Path, pairs: list[tuple[Picture, Picture]]) -> None:
    """Each ideal picture above the drawn one, ten to a row."""
    cells = [np.pad(np.vstack(pair), ((3, 3), (1, 1), (0, 0))) for pair in pairs]
    rows = [np.hstack(cells[at : at + 10]) for at in range(0, len(cells), 10)]
    Image.fromarray(np.vstack(rows)).save(path)
