"""Fits a picture to the output size, and makes the control maps that need no model."""

import functools
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageOps

from shardstudio.imaging.control import lines

Size = tuple[int, int]


def size_like(shape: Size, side: int, multiple: int) -> Size:
    """The size with about ``side`` squared pixels that is closest to a shape, up to 8 to 1."""
    stretch = math.sqrt(min(8, max(1 / 8, shape[0] / shape[1])))
    least = math.ceil(16 / multiple)
    width, height = (
        max(least, round(n / multiple)) * multiple for n in (side * stretch, side / stretch)
    )
    return width, height


@functools.cache
def largest_size(side: int, multiple: int) -> Size:
    """Of all that ``size_like`` gives. Rounding makes some a little larger than the square."""
    shapes = ((width, 1000) for width in range(1000, 8001, 5))
    return max((size_like(shape, side, multiple) for shape in shapes), key=math.prod)


def scaled_size(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def fitted_region(image: Image.Image, size: Size, fit: str) -> Image.Image:
    """Scaled without stretching: cropped to fill ``size``, or small enough to be padded to it."""
    if fit == "crop":
        return ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    scale = min(size[0] / image.width, size[1] / image.height)
    return image.resize(scaled_size(image.size, scale), Image.Resampling.LANCZOS)


def padded(image: Image.Image, size: Size) -> Image.Image:
    """Pad the finished map, not the picture, or the border would show up as an edge."""
    canvas = Image.new("RGB", size)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def side_by_side(images: Sequence[Image.Image], height: int) -> Image.Image:
    """From left to right, at one height. A strip is cropped to 8 to 1."""
    widths = [max(1, round(height * min(8, image.width / image.height))) for image in images]
    canvas, left = Image.new("RGB", (sum(widths), height)), 0
    for image, width in zip(images, widths, strict=True):
        canvas.paste(fitted_region(image, (width, height), "crop"), (left, 0))
        left += width
    return canvas


def simple_map(
    image: Image.Image, preprocess: str, canny_thresholds: tuple[int, int]
) -> Image.Image:
    pixels = np.asarray(image)
    if preprocess == "canny":
        pixels = cv2.Canny(pixels, *canny_thresholds)
    elif preprocess == "soft-edge":
        pixels = lines.soft_edges(pixels)
    elif preprocess == "line-art":
        pixels = lines.line_art(pixels)
    elif preprocess == "gray":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    elif preprocess == "blur":
        pixels = cv2.GaussianBlur(pixels, (0, 0), max(image.size) / 128)
    return Image.fromarray(pixels).convert("RGB")
