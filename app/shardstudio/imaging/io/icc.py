"""ICC profiles: converts pixels to and from sRGB, and builds one from a file's colour tags.

Those are PNG's chunks, HEIF's nclx, and a camera's mark for Adobe RGB.
"""

import contextlib
import io
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from shardstudio.imaging.io.formats import Unreadable, unsupported
from shardstudio.imaging.metadata.embedded import read_chunk

Primaries = tuple[float, ...]  # x and y of white, red, green and blue, as in a PNG's cHRM
SRGB_PRIMARIES = 0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_LEVELS = np.array([0, 8, 24, 64, 128, 192, 255], np.uint8)
_PROBE = Image.fromarray(np.stack(np.meshgrid(*[_LEVELS] * 3), -1).reshape(1, -1, 3))
_D65, _C = (0.3127, 0.329), (0.31, 0.316)
_P3 = 0.68, 0.32, 0.265, 0.69, 0.15, 0.06
_ADOBE_RGB = *_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06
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


def space_of(profile: bytes | None) -> str:
    """Such as RGB, GRAY or CMYK."""
    return (profile or b"")[16:20].decode("latin-1").strip()


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """As a viewer shows it. It is the same object if that changes nothing."""
    if profile is None or (space_of(profile) == "RGB" and is_srgb(profile)):
        return image
    return _converted(image, profile, None)


def from_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile is None or is_srgb(profile):
        return image
    return _converted(image, None, profile)


def fits_srgb(image: Image.Image, profile: bytes | None) -> bool:
    """Whether nearly all of its colours come back from sRGB as they were."""
    back = from_srgb(to_srgb(image, profile), profile)
    return back is image or bool((_gaps(back, image) > 3).mean() < 0.002)


def srgb_encoded(light: np.ndarray) -> np.ndarray:
    """From 0 to 1, as ``light`` is."""
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def profile_for(primaries: Primaries, gamma: float | None) -> bytes:
    """A version 2 display profile. Without ``gamma``, it has sRGB's curve."""
    curve = b"curv" + bytes(4)
    if gamma is None:
        light = np.linspace(0, 1, 2**16)
        table = np.interp(np.linspace(0, 1, 1024), srgb_encoded(light), light)
        curve += struct.pack(">I", 1024) + (table * 65535).round().astype(">u2").tobytes()
    else:
        curve += struct.pack(">IH2x", 1, round(gamma * 256))
    name = b"From the colour tag\0"
    tags = {
        b"desc": b"desc" + struct.pack(">4xI", len(name)) + name + bytes(80),
        b"cprt": b"text" + bytes(4) + b"No copyright" + bytes(4),
        b"wtpt": _xyz(_D50),
    }
    for letter, column in zip((b"r", b"g", b"b"), _to_xyz(primaries).T, strict=True):
        tags |= {letter + b"XYZ": _xyz(column), letter + b"TRC": curve}
    index, size = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for signature, data in tags.items():
        index += struct.pack(">4sII", signature, size, len(data))
        size += len(data)
    date = 2000, 1, 1, 0, 0, 0
    header = struct.pack(">I4xI12s6H4s28x", size, 0x02100000, b"mntrRGB XYZ ", *date, b"acsp")
    return (header + _xyz(_D50)[8:]).ljust(128, b"\0") + index + b"".join(tags.values())


def _to_xyz(primaries: Primaries) -> np.ndarray:
    """The matrix from linear RGB to XYZ, adapted to the D50 white that ICC asks for."""
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white, colours = points[:, 0] / y[0], points[:, 1:]
    cones = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
    return np.linalg.solve(_BRADFORD, cones @ _BRADFORD) @ colours * np.linalg.solve(colours, white)


def _xyz(values: np.ndarray) -> bytes:
    return b"XYZ " + bytes(4) + (values * 65536).round().astype(">i4").tobytes()


def is_srgb(profile: bytes) -> bool:
    """There are many sRGB profiles, so they are told by what they do."""
    return bool(_gaps(_converted(_PROBE, profile, None), _PROBE).mean() < 1)


def _converted(image: Image.Image, source: bytes | None, target: bytes | None) -> Image.Image:
    """None is sRGB. A profile that cannot be used is passed over, as viewers do."""
    ends = [io.BytesIO(end) if end else ImageCms.createProfile("sRGB") for end in (source, target)]
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    try:
        converted = ImageCms.profileToProfile(image, ends[0], ends[1], outputMode=mode) or image
    except ImageCms.PyCMSError:
        return image
    converted.info = {}
    return converted


def _gaps(one: Image.Image, other: Image.Image) -> np.ndarray:
    return np.abs(np.asarray(one, np.int16) - np.asarray(other)).max(axis=2)


class Tag(NamedTuple):
    """Its defaults are sRGB."""

    primaries: Primaries = SRGB_PRIMARIES
    gamma: float | None = None  # light is a value to this power
    is_narrow: bool = False  # its values run from 16 to 235

    def profile(self) -> bytes | None:
        if self.gamma is None and np.allclose(self.primaries, SRGB_PRIMARIES, atol=0.002):
            return None
        return profile_for(self.primaries, self.gamma)


def tag_of(image: Image.Image, path: Path | None) -> Tag | None:
    """None if its ICC profile decides. A PNG's order is cICP, iCCP, sRGB, then gAMA and cHRM."""
    has_profile = bool(image.info.get("icc_profile"))
    if path and image.format == "PNG" and len(cicp := read_chunk(path, b"cICP")) == 4:
        # Beside an HDR tag, a profile is there for the programs that cannot show HDR.
        is_stand_in = has_profile and cicp[1] in _HIGH_RANGE
        return None if is_stand_in else _coded(cicp[0], cicp[1])._replace(is_narrow=not cicp[3])
    if has_profile:
        return None
    if image.format in ("JPEG", "MPO") and _is_adobe_rgb(image):
        return Tag(_ADOBE_RGB, 563 / 256)
    nclx = image.info.get("nclx_profile")
    if path and image.format == "AVIF":  # Pillow does not pass it on
        with contextlib.suppress(ValueError, SyntaxError, RuntimeError, EOFError):
            nclx = pillow_heif.open_heif(path).info.get("nclx_profile")
    if isinstance(nclx, dict):
        return _coded(nclx["color_primaries"], nclx["transfer_characteristics"])
    if "srgb" in image.info:
        return Tag()
    return Tag(_primaries(image.info.get("chromaticity")), _gamma(image.info.get("gamma")))


def _is_adobe_rgb(image: Image.Image) -> bool:
    """Cameras embed no profile for it, and only name it in EXIF."""
    try:
        return (
            image.getexif().get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
            == "R03"
        )
    except Exception:  # it has none, or Pillow raises one of many classes for a damaged one
        return False


def _coded(primaries: int, transfer: int) -> Tag:
    if transfer in _HIGH_RANGE:
        raise Unreadable(unsupported(f"in HDR ({_HIGH_RANGE[transfer]})", "an SDR PNG or JPEG"))
    return Tag(_PRIMARIES.get(primaries, SRGB_PRIMARIES), _GAMMAS.get(transfer))


def _gamma(stored: object) -> float | None:
    """Programs write 1/2.2 when they mean sRGB. A text chunk of that name is no number."""
    if not isinstance(stored, float) or not 0.1 <= stored <= 10 or abs(stored - 1 / 2.2) < 0.01:
        return None
    return 1 / stored


def _primaries(stored: object) -> Primaries:
    """Some programs write zeros. White must lie inside the triangle of the three."""
    if isinstance(stored, tuple) and len(stored) == 8 and max(stored) <= 1:
        points = np.column_stack([np.reshape(stored, (4, 2)), np.ones(4)]).T
        with contextlib.suppress(np.linalg.LinAlgError):
            if (np.linalg.solve(points[:, 1:], points[:, 0]) > 0.01).all():
                return stored
    return SRGB_PRIMARIES
