import pytest
from PIL import Image

from app.engine.picture_pool import PicturePool
from app.imaging.control import size_like
from components.pictures import outline


@pytest.mark.parametrize("size", [(4032, 3024), (1999, 3001), (700, 700), (3, 9000)])
def test_a_photos_outline_is_small_and_gives_the_size_that_the_upright_photo_gives(size, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    Image.new("L", size).save(tmp_path / "photo.jpg", exif=exif)
    small = outline(PicturePool(), tmp_path / "photo.jpg")
    assert max(small.size) <= 512
    assert size_like(small.size, 1024, 16) == size_like(size[::-1], 1024, 16)
