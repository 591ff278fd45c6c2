"""Colour matching on photos with an imposed drift. docs/pictures.md has the figures."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from shardstudio.imaging.io.reading import read_picture
from shardstudio.imaging.masks import inpainting
from shardstudio.requests.tasks import InpaintRequest

SIDE = 512
_ACROSS = np.linspace(-1, 1, SIDE)[:, None]
DRIFTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda pixels: pixels,
    "cast": lambda pixels: pixels + np.array([8, -3, -10]),
    "contrast": lambda pixels: 0.88 * pixels + 20,
    "gamma": lambda pixels: 255 * (pixels / 255) ** 1.15,
    "uneven": lambda pixels: pixels + _ACROSS * [24, 16, -16],
}


def oval(size: tuple[int, int], share: float) -> Image.Image:
    mask = Image.new("L", size)
    corners = [side * (1 + sign * share) / 2 for sign in (-1, 1) for side in size]
    ImageDraw.Draw(mask).ellipse(corners, 255)
    return mask


def errors(path: Path, drift: str, match: bool) -> tuple[float, float]:
    """At the seam and on a new object, against the same answer without the drift."""
    photo = read_picture(path).flattened()
    mask = oval(photo.size, 0.5)
    request = InpaintRequest(image=photo, mask=mask, size=(SIDE, SIDE))
    plain = inpainting.canvas(request, SIDE, 8)
    # A stand-in for a model: it softens and adds grain as a VAE does, and draws a blue object.
    answer = plain.model_inputs()[0].filter(ImageFilter.GaussianBlur(0.7))
    answer.paste((40, 70, 200), oval(answer.size, 0.2))
    pixels = (np.asarray(answer) + np.random.default_rng(0).normal(0, 2, (SIDE, SIDE, 3))).clip(0)
    canvas = inpainting.canvas(replace(request, match_colours=match), SIDE, 8)
    drifted, ideal = (
        Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
        for values in (DRIFTS[drift](pixels), pixels)
    )
    gaps = np.abs(np.asarray(canvas.merged(drifted), int) - np.asarray(plain.merged(ideal)))
    rim = np.asarray(mask) > cv2.erode(np.asarray(mask), np.ones((5, 5), np.uint8))
    return gaps[rim].mean(), gaps[np.asarray(oval(photo.size, 0.1)) > 0].mean()


def main() -> None:
    paths = [Path(name) for name in sys.argv[1:]]
    for drift in DRIFTS:
        before, after = (np.mean([errors(p, drift, m) for p in paths], 0) for m in (False, True))
        seam, new = (f"{one:.1f} to {other:.1f}" for one, other in zip(before, after, strict=True))
        print(f"{drift}: at the seam {seam}, on the new object {new}")
    photo = read_picture(paths[0]).flattened().resize((6000, 4000))
    plain = InpaintRequest(image=photo, mask=oval(photo.size, 0.5))
    requests = {
        "plain": plain,
        "remove": replace(plain, remove=True),
        "match colours": replace(plain, match_colours=True),
    }
    for name, request in requests.items():
        start = time.process_time()
        seen, _ = inpainting.canvas(request, 1024, 8).model_inputs()
        inpainting.canvas(request, 1024, 8).merged(seen)
        print(f"24 megapixels, {name}: {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
