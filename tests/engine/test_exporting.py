"""History's PNGs as downloads: their names, their formats, and that Delete reaches them."""

import contextlib
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from shardstudio.errors import BadInput
from shardstudio.events import Saved
from shardstudio.imaging.metadata.photo_details import read_details
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.requests.batches import Batch
from shardstudio.requests.output import Output
from shardstudio.requests.upscale import UpscaleRequest
from shardstudio.store import OWNER, Store
from shardstudio_ui.downloads import Downloads
from shardstudio_ui.files import Files
from tests import jobs, tiny
from tests.imaging import photos
from tests.imaging.io.test_writing import P3
from tests.pipelines.cases import edit

AS_THE_PHOTOS = Output(format="same", name="{stem}", keep_location=True)


@pytest.fixture
def shoot(engines, tmp_path):
    """An engine that has enlarged three photos, its downloads, and their names in History."""
    engine = engines(store=Store.open(tmp_path / "data"))
    files = [photos.save(tmp_path / f"SKU-{n}.jpg", tiny.picture(seed=n)) for n in range(3)]
    request = UpscaleRequest(image=files[0], model="flux", strength=0, seed=1)
    jobs.pictures(engine.submit(Batch(request, tuple({"image": file} for file in files))))
    with contextlib.closing(Files()) as cache:
        engine.store.eraser.remove_copies = cache.remove_copies
        yield engine, Downloads(engine, cache), [f"SKU-{n}-upscale-00{n}-1.png" for n in range(3)]


def test_a_zip_has_the_job_under_the_names_and_delete_leaves_no_copy(shoot, tmp_path):
    engine, downloads, made = shoot
    assert not any(photos.has_location(tmp_path / "data" / name) for name in made)
    single = downloads.picture(OWNER, engine.exporter.of_picture(OWNER, made[0], AS_THE_PHOTOS))
    whole = downloads.job_of(OWNER, made[1], AS_THE_PHOTOS, print)
    with zipfile.ZipFile(whole.path) as archive:
        assert (archive.namelist(), whole.notices) == (["SKU-0.jpg", "SKU-1.jpg", "SKU-2.jpg"], [])
        assert archive.read("SKU-0.jpg") == (file := Path(single.path)).read_bytes()
    assert photos.has_location(file) and read_details(file).texts == photos.TEXTS
    assert read_record(file) == read_record(tmp_path / "data" / made[0])
    with pytest.raises(BadInput, match="no longer in History"):
        downloads.job_of("visitor", made[1], AS_THE_PHOTOS, print)

    engine.store.eraser.delete(OWNER, made[0])
    assert not file.exists() and not Path(whole.path).exists()
    rest = downloads.job_of(OWNER, made[1], AS_THE_PHOTOS, print)
    with zipfile.ZipFile(rest.path) as archive:
        assert archive.namelist() == ["SKU-1.jpg", "SKU-2.jpg"] and "1 of the job's 3" in rest[1][0]


@pytest.mark.parametrize("has_job", [True, False])
def test_a_picture_outlasts_its_job_and_then_its_input(shoot, tmp_path, has_job):
    engine, downloads, made = shoot

    def download():
        return downloads.picture(OWNER, engine.exporter.of_picture(OWNER, made[1], AS_THE_PHOTOS))

    if not has_job:
        engine.store.jobs.remove(engine.store.jobs.maker_of(OWNER, made[1])[0])
    path, notices = download()
    assert (Path(path).name, notices, photos.has_location(Path(path))) == ("SKU-1.jpg", [], True)
    engine.store.inputs.remove(OWNER, read_record(Path(path))["inputs"]["image"])
    path, notices = download()
    assert path.endswith(".png") and "no longer stored" in notices[0]


def test_every_task_passes_on_what_its_photo_brought_and_tells_what_it_cannot(engines, tmp_path):
    cut_out = Image.merge("RGBA", (*tiny.picture().split(), tiny.mask()))
    photo = photos.save(tmp_path / "a.png", cut_out, exif=photos.exif(), icc_profile=P3)
    engine, lost = engines(), ["on white, and its result is opaque", "its result is in sRGB"]
    for request, texts, notices in (
        (jobs.inpaint(model="flux", image=photo), photos.TEXTS, []),
        (jobs.flux(controls=(), init_image=photo), photos.TEXTS, lost),
        (jobs.flux(controls=(jobs.control(image=photo),)), {}, []),
        (edit("kontext", photo), photos.TEXTS, lost),
    ):
        job = engine.submit(request)
        (path,) = (event.path for event in job.events() if isinstance(event, Saved))
        assert read_details(path).texts == texts and not photos.has_location(path)
        assert [words for words in lost if any(words in text for text in job.notices)] == notices


def test_a_result_that_was_sent_on_is_still_named_after_its_photo(shoot, tmp_path):
    engine, downloads, made = shoot
    request = UpscaleRequest(image=tmp_path / "data" / made[0], model="flux", strength=0)
    (saved,) = (event for event in engine.submit(request).events() if isinstance(event, Saved))

    def download():
        export = engine.exporter.of_picture(OWNER, saved.path.name, AS_THE_PHOTOS)
        return downloads.picture(OWNER, export)

    path, notices = download()
    assert (Path(path).name, notices, photos.has_location(Path(path))) == ("SKU-0.jpg", [], True)
    engine.store.inputs.remove(OWNER, read_record(request.image)["inputs"]["image"])
    assert "no longer stored" in download().notices[0]
