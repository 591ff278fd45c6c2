"""Cuts out what the model should see, and puts its answer back into the full picture."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import Size, size_like
from shardstudio.imaging.io import icc
from shardstudio.imaging.io.reading import MAX_PIXELS, Picture, read_mask_with_notice, read_picture
from shardstudio.imaging.masks import retouching
from shardstudio.requests.tasks import InpaintRequest

Box = tuple[int, int, int, int]  # left, top, right, bottom
_MOST_PADDING = 4  # times the picture's own pixels


class Region(NamedTuple):
    """In the pixels of the outpainted picture."""

    blend: np.ndarray  # 0 keeps a pixel, 255 replaces it
    box: Box  # what the model sees; it may reach past the picture's edges
    size: Size  # at which the model sees it


@dataclass(frozen=True)
class Canvas:
    picture: Picture
    blend: np.ndarray
    box: Box
    size: Size
    remove: bool = False
    match_colours: bool = False
    notices: tuple[str, ...] = ()

    def model_inputs(self) -> tuple[Image.Image, Image.Image]:
        image, mask = self._view
        return icc.to_srgb(image, self._profile), mask

    def merged(self, drawn: Image.Image) -> Image.Image:
        """Only the part of the box that lies on the picture is enlarged."""
        drawn = icc.from_srgb(drawn, self._profile)
        if self.match_colours:
            drawn = retouching.matched(drawn, *self._view)
        inside = _inside(self.box, self.picture.rgb.size)
        left, top, right, bottom = _relative(inside, self.box)
        width, height = _size_of(self.box)
        part = (
            left * drawn.width / width,
            top * drawn.height / height,
            right * drawn.width / width,
            bottom * drawn.height / height,
        )
        patch = drawn.resize(_size_of(inside), Image.Resampling.LANCZOS, part)
        merged, blend = self.picture.image(), Image.fromarray(_cut(self.blend, inside))
        if self.picture.alpha:  # as a layer over it, so that what is hidden has no weight
            patch.putalpha(blend)
            merged.alpha_composite(patch, inside[:2])
        else:
            merged.paste(patch, inside[:2], blend)
        return merged

    @functools.cached_property
    def _profile(self) -> bytes | None:
        """None if the model gets the picture's own values, as sRGB would clip them to a seam."""
        profile = self.picture.icc_profile
        return profile if profile and icc.fits_srgb(self._view[0], profile) else None

    @functools.cached_property
    def _view(self) -> tuple[Image.Image, Image.Image]:
        """The box and its mask at the model's size, in the picture's own colours."""
        rgb, mask, box = self._within_bounds()
        inside = _inside(box, rgb.size)
        image = Image.fromarray(_cut(np.asarray(rgb.crop(inside)), _relative(box, inside)))
        mask = _cut(mask, box)
        # Any covered pixel counts, so that a thin stroke survives reduction.
        shrinks = self.size[0] < image.width
        mask = cv2.resize(
            mask, self.size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        )
        covered = Image.fromarray((mask > 0).astype(np.uint8) * 255)
        return image.resize(self.size, Image.Resampling.LANCZOS), covered

    def _shown(self) -> Image.Image:
        """The whole picture without what the model must not see, before any resizing spreads it."""
        rgb, alpha, area = self.picture.rgb, self.picture.alpha, self.blend > 0
        shown = Picture(rgb, alpha).flattened()
        if self.remove:
            return retouching.filled(shown, area)
        # Left white, a hole would come back as a white patch at any strength below 1.
        if alpha and (holes := retouching.holes(np.asarray(alpha), area)).any():
            return Image.composite(rgb, _background(shown, holes), alpha)
        return shown

    def _within_bounds(self) -> tuple[Image.Image, np.ndarray, Box]:
        """The picture, mask and box. Reduced if the box is mostly padding, as round a strip."""
        rgb, mask = self._shown(), (self.blend > 0).astype(np.uint8) * 255
        width, height = _size_of(self.box)
        factor = min(width // self.size[0], height // self.size[1])
        if factor < 2 or width * height <= _MOST_PADDING * rgb.width * rgb.height:
            return rgb, mask, self.box
        rgb = rgb.reduce(factor)
        covered = np.asarray(Image.fromarray(mask).convert("F").reduce(factor)) > 0
        left, top, right, bottom = self.box
        box = left // factor, top // factor, math.ceil(right / factor), math.ceil(bottom / factor)
        return rgb, covered.astype(np.uint8) * 255, box


def canvas(request: InpaintRequest, native_size: int, multiple: int) -> Canvas:
    picture = read_picture(request.image)
    mask, notice = (None, None) if request.mask is None else read_mask_with_notice(request.mask)
    blend, box, size = region(request, mask, picture.rgb.size, native_size, multiple)
    if any(request.outpaint):
        picture = _extended(picture, request.outpaint)
    notices = [notice] if notice else []
    if picture.alpha and (np.asarray(picture.alpha)[blend > 0] < 128).any():
        notices.append("The picture has transparency in the area. What is painted there is opaque.")
    return Canvas(picture, blend, box, size, request.remove, request.match_colours, tuple(notices))


def region(
    request: InpaintRequest, given: np.ndarray | None, shape: Size, native_size: int, multiple: int
) -> Region:
    """From the ``given`` mask and the picture's ``shape`` alone, so that the page can show it."""
    left, top, right, bottom = request.outpaint
    full = shape[0] + left + right, shape[1] + top + bottom
    if any(request.outpaint) and full[0] * full[1] > MAX_PIXELS:
        raise BadInput(
            f"Outpainting would give more than {MAX_PIXELS // 10**6} megapixels. Add fewer pixels."
        )
    mask = np.zeros(shape[::-1], dtype=bool)
    if given is not None:
        mask = scaled_mask(given, shape) ^ request.invert
    if any(request.outpaint):
        mask = np.pad(mask, ((top, bottom), (left, right)), constant_values=True)
    if not mask.any():
        how = (
            "Inverted, it covers nothing"
            if request.invert
            else "Paint the area to repaint, in white or on transparency"
        )
        raise BadInput(f"The mask is empty. {how}.")
    blend = softened(mask, request.grow, request.feather)
    box = (0, 0, *full)
    if not request.whole:
        box = _around(blend, request.context, request.size or (native_size, native_size))
    size = request.size or size_like(_size_of(box), native_size, multiple)
    return Region(blend, _shaped_like(box, size, full), size)


def softened(mask: np.ndarray, grow: int, feather: int) -> np.ndarray:
    """Opaque up to ``grow`` pixels from the mask, then fading out over ``feather`` more."""
    if not (grow or feather):
        return mask.astype(np.uint8) * 255
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    reach = grow + feather + 1
    rows = slice(max(0, top - reach), top + height + reach)
    columns = slice(max(0, left - reach), left + width + reach)
    outside = (~mask[rows, columns]).astype(np.uint8)
    distance = cv2.distanceTransform(outside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    fade = (reach - distance) * (255 / (feather + 1))
    blend = np.zeros(mask.shape, np.uint8)
    near = blend[rows, columns]
    near[:] = fade.clip(0, 255, out=fade).round(out=fade)
    near[distance <= grow + 1e-3] = 255
    near[distance > grow + feather + 1e-3] = 0
    return blend


def scaled_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    (height, width), (full_width, full_height) = mask.shape, size
    if (width, height) == size:
        return mask
    # Reducing a picture rounds each side by up to a pixel.
    if abs(width * full_height - height * full_width) > max(full_width, full_height, width, height):
        raise BadInput(
            f"The mask is {width}x{height}, which is not the shape of the "
            f"{full_width}x{full_height} picture. Give a mask of the same shape, at any size."
        )
    scaled = Image.fromarray(mask.astype(np.uint8) * 255).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(scaled) >= 128


def _extended(picture: Picture, amounts: Box) -> Picture:
    """Alpha repeats with the colours, so that what was hidden at an edge stays hidden."""
    left, top, right, bottom = amounts
    box = -left, -top, picture.rgb.width + right, picture.rgb.height + bottom
    rgb = Image.fromarray(_cut(np.asarray(picture.rgb), box))
    alpha = picture.alpha and Image.fromarray(_cut(np.asarray(picture.alpha), box))
    return Picture(rgb, alpha, picture.icc_profile)


def _background(shown: Image.Image, holes: np.ndarray) -> Image.Image:
    """What lies behind the picture: white, and in the holes the colours of their surroundings."""
    white = Image.new("RGB", shown.size, "white")
    return Image.composite(retouching.filled(shown, holes), white, Image.fromarray(holes))


def _around(blend: np.ndarray, context: float, least: Size) -> Box:
    """The mask with its context. A small mask gets more, rather than being enlarged."""
    left, top, width, height = cv2.boundingRect(blend)
    margin = 2 * round(context * max(width, height))
    full_height, full_width = blend.shape
    left, right = _widened(
        left, left + width, min(full_width, max(width + margin, least[0])), full_width
    )
    top, bottom = _widened(
        top, top + height, min(full_height, max(height + margin, least[1])), full_height
    )
    return left, top, right, bottom


def _shaped_like(box: Box, size: Size, full: Size) -> Box:
    """Widen one way to the model's shape, so that nothing is stretched."""
    left, top, right, bottom = box
    scale = max((right - left) / size[0], (bottom - top) / size[1])
    left, right = _widened(left, right, round(size[0] * scale), full[0])
    top, bottom = _widened(top, bottom, round(size[1] * scale), full[1])
    return left, top, right, bottom


def _widened(start: int, end: int, length: int, limit: int) -> tuple[int, int]:
    """Centred on the span, then slid to lie inside 0 to ``limit``, or else to cover it."""
    start -= (length - (end - start)) // 2
    low, high = sorted((0, limit - length))
    start = min(max(start, low), high)
    return start, start + length


def _size_of(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def _inside(box: Box, size: Size) -> Box:
    return max(box[0], 0), max(box[1], 0), min(box[2], size[0]), min(box[3], size[1])


def _relative(box: Box, origin: Box) -> Box:
    return box[0] - origin[0], box[1] - origin[1], box[2] - origin[0], box[3] - origin[1]


def _cut(pixels: np.ndarray, box: Box) -> np.ndarray:
    """Past the edges, the edge pixels repeat."""
    left, top, right, bottom = box
    inside = pixels[max(top, 0) : bottom, max(left, 0) : right]
    margins = [
        (max(-top, 0), max(bottom - len(pixels), 0)),
        (max(-left, 0), max(right - pixels.shape[1], 0)),
    ]
    return np.pad(inside, margins + [(0, 0)] * (pixels.ndim - 2), mode="edge")
