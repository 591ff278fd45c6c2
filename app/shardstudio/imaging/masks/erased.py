"""A mask as OpenAI's API means it: the transparent part, whatever the rest shows."""

from pathlib import Path

from shardstudio.imaging.io.reading import read_picture


def write_erased_part(source: Path, target: Path, role: str) -> bool:
    """As white on black. False, with nothing written, if no pixel is at least half transparent."""
    alpha = read_picture(source, role).alpha
    if alpha is None or not any(alpha.histogram()[:128]):
        return False
    alpha.point(lambda level: 255 * (level < 128), "1").save(target, compress_level=1)
    return True
