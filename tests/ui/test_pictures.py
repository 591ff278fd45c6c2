import pytest

from shardstudio.imaging.control.maps import size_like
from shardstudio_ui.widgets.pictures import outline


@pytest.mark.parametrize("size", [(4032, 3024), (1999, 3001), (700, 700), (3, 9000)])
def test_a_photos_outline_is_small_and_gives_the_size_that_the_photo_gives(size):
    small = outline(size)
    assert max(small.size) <= 512
    assert size_like(small.size, 1024, 16) == size_like(size, 1024, 16)
