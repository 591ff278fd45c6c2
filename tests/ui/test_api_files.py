"""The API's upscale, and the files that it answers with."""

import contextlib
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image

from shardstudio.imaging.metadata.photo_details import read_details
from tests import tiny
from tests.imaging import photos
from tests.jobs import wait_until


def test_files_come_in_the_format_and_under_the_names_that_were_asked_for(studio, tmp_path):
    cut_out = Image.merge("RGBA", (*tiny.picture().split(), tiny.mask()))
    photo = handle_file(photos.save(tmp_path / "SKU-1000.webp", cut_out))
    asked = {"image": photo, "strength": 0, "name": "{stem}", "count": 2, "api_name": "/upscale"}
    with contextlib.closing(Client(studio.address, verbose=False)) as client:
        files, info = client.predict(**asked, format="jpeg", quality=70)
        assert [Path(file).name for file in files] == ["SKU-1000.jpg", "SKU-1000-2.jpg"]
        assert read_details(Path(files[0])).texts == photos.TEXTS
        assert ["no transparency" in text for text in info["notices"]] == [True]
        assert not photos.has_location(Path(files[0]))

        job = client.predict(**asked, format="same", keep_location=True, wait=False)[1]["id"]
        wait_until(lambda: client.predict(job, api_name="/job")[1]["state"] == "done")
        (file,), _ = client.predict(job, 1, api_name="/job")
        assert file.endswith(".webp") and photos.has_location(Path(file))
        with pytest.raises(AppError, match="A PNG is lossless"):
            client.predict(**asked, quality=70)
        assert client.predict("upscale", scale=4, api_name="/plan")["tiles"] == 16
    assert not any(map(photos.has_location, studio.pictures()[-4:]))
