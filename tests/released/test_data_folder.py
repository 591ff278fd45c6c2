"""Release 7800b06 wrote the folder of that name, which must stay as it is.

It made and starred one picture, and was stopped with its queue paused and three jobs waiting.
`expected` has what it made of those jobs when it was started again.
"""

import contextlib
import shutil
from pathlib import Path

from shardstudio import settings
from shardstudio.engine import OWNER, Engine
from shardstudio.engine.fleet import hosts
from shardstudio.settings import sources
from shardstudio.settings.tab_choices import restore_hardware
from shardstudio.store import Store
from shardstudio.store.history import Query
from shardstudio.units import MIB
from tests import jobs

SAMPLE = Path(__file__).parent / "7800b06"


def test_its_config_and_data_open_whole_and_its_jobs_are_finished(tmp_path):
    folder, warnings = shutil.copytree(SAMPLE, tmp_path / "sample"), []
    chosen, host = hosts.detect(sources.load({"config": str(folder / "config.toml")}, {}))
    chosen = restore_hardware(chosen, host.selected, warnings.append)
    assert chosen.hardware == settings.Hardware(
        strategy="stages", cap={0: 200 * MIB}, pin={"vae": 1}
    )
    assert (chosen.limits.max_steps, chosen.data_dir, warnings) == (60, folder / "data", [])

    store = Store.open(chosen.data_dir)
    with contextlib.closing(Engine(chosen, host, store=store)) as engine:
        assert (engine.paused, store.notices) == (True, [])
        waiting = {job.batch.request.kind: job for job in engine.jobs()}
        assert list(waiting) == ["flux", "inpaint", "edit"]
        engine.pause(False)
        for task, job in waiting.items():
            [made] = jobs.pictures(job)
            assert jobs.difference(made, jobs.pixels(SAMPLE / f"expected/{task}.png")) <= 1

        store.history.read_folder(OWNER)
        listed = store.history.page(OWNER, Query(), None, 10).pictures
        assert {picture.prompt: picture.starred for picture in listed} == {
            "a green square": True,
            "a red star on blue": False,
            "(yellow)": False,
            "make it purple": False,
        }
