"""What a file says of its colours without an ICC profile: PNG's chunks, and HEIF's nclx."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image

from shardstudio.imaging.io import icc
from shardstudio.imaging.io.formats import Unreadable, unsupported
from shardstudio.imaging.metadata.png_text import read_chunk

_D65, _C = (0.3127, 0.329), (0.31, 0.316)
_P3 = 0.68, 0.32, 0.265, 0.69, 0.15, 0.06
_NTSC = *_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07
# The code points of ITU-T H.273. The others are sRGB's, or say nothing.
_PRIMARIES = {
    4: (*_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: _NTSC,
    7: _NTSC,
    8: (*_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    10: (1 / 3, 1 / 3, 1, 0, 0, 1, 0, 0),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # video's curves are taken as sRGB's
_HIGH_RANGE = {9: "log", 10: "log", 16: "PQ", 18: "HLG"}


class Tag(NamedTuple):
    """Its defaults are sRGB."""

    primaries: icc.Primaries = icc.SRGB_PRIMARIES
    gamma: float | None = None  # light is a value to this power
    is_narrow: bool = False  # its values run from 16 to 235

    def profile(self) -> bytes | None:
        if self.gamma is None and np.allclose(self.primaries, icc.SRGB_PRIMARIES, atol=0.002):
            return None
        return icc.profile_for(self.primaries, self.gamma)


def tag_of(image: Image.Image, path: Path | None) -> Tag | None:
    """None if its ICC profile decides. A PNG's order is cICP, iCCP, sRGB, then gAMA and cHRM."""
    has_profile = bool(image.info.get("icc_profile"))
    if path and image.format == "PNG" and len(cicp := read_chunk(path, b"cICP")) == 4:
        # Beside an HDR tag, a profile is there for the programs that cannot show HDR.
        is_stand_in = has_profile and cicp[1] in _HIGH_RANGE
        return None if is_stand_in else _coded(cicp[0], cicp[1])._replace(is_narrow=not cicp[3])
    if has_profile:
        return None
    nclx = image.info.get("nclx_profile")
    if path and image.format == "AVIF":  # Pillow does not pass it on
        with contextlib.suppress(ValueError, SyntaxError, RuntimeError, EOFError):
            nclx = pillow_heif.open_heif(path).info.get("nclx_profile")
    if isinstance(nclx, dict):
        return _coded(nclx["color_primaries"], nclx["transfer_characteristics"])
    if "srgb" in image.info:
        return Tag()
    return Tag(_primaries(image.info.get("chromaticity")), _gamma(image.info.get("gamma")))


def _coded(primaries: int, transfer: int) -> Tag:
    if transfer in _HIGH_RANGE:
        raise Unreadable(unsupported(f"in HDR ({_HIGH_RANGE[transfer]})", "an SDR PNG or JPEG"))
    return Tag(_PRIMARIES.get(primaries, icc.SRGB_PRIMARIES), _GAMMAS.get(transfer))


def _gamma(stored: object) -> float | None:
    """Programs write 1/2.2 when they mean sRGB. A text chunk of that name is no number."""
    if not isinstance(stored, float) or not 0.1 <= stored <= 10 or abs(stored - 1 / 2.2) < 0.01:
        return None
    return 1 / stored


def _primaries(stored: object) -> icc.Primaries:
    """Some programs write zeros. White must lie inside the triangle of the three."""
    if isinstance(stored, tuple) and len(stored) == 8 and max(stored) <= 1:
        points = np.column_stack([np.reshape(stored, (4, 2)), np.ones(4)]).T
        with contextlib.suppress(np.linalg.LinAlgError):
            if (np.linalg.solve(points[:, 1:], points[:, 0]) > 0.01).all():
                return stored
    return icc.SRGB_PRIMARIES
