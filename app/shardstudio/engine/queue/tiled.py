"""An upscaled picture on its way: the first pass, and then its tiles, which are drawn apart."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardstudio.engine.fleet.fleet import Fleet
from shardstudio.engine.fleet.upscalers import run_upscaler
from shardstudio.engine.helpers.picture_pool import PicturePool
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.engine.queue.job import Job, TiledPicture
from shardstudio.engine.queue.saving import explaining_the_disk
from shardstudio.events import TILES, Progress
from shardstudio.imaging.tiles import TileFolder, cut_with_lanczos
from shardstudio.pipelines.upscaling import tile_inputs
from shardstudio.protocol import Draw, Update
from shardstudio.removal import remove_folder
from shardstudio.requests.prepared import TiledInputs
from shardstudio.requests.upscale import UpscaleRequest


class Tiler:
    def __init__(self, root: Path, pool: PicturePool, fleet: Fleet) -> None:
        """``root`` is a folder of its own, which a server that was killed has left full."""
        self._root, self._pool, self._fleet = root, pool, fleet
        remove_folder(root)

    def enlarge(self, job: Job, index: int, resolved: Resolved) -> TiledPicture:
        request, inputs = resolved.request, resolved.inputs
        assert isinstance(request, UpscaleRequest) and isinstance(inputs, TiledInputs)
        folder = TileFolder(self._root / job.id / str(index), inputs.tiling)
        photo, (width, height) = Path(str(request.image)), inputs.tiling.size
        job.emit(Progress("Enlarging", picture=index))
        with explaining_the_disk("The enlarged picture could not be stored"):
            if request.upscaler:
                run_upscaler(self._fleet, job, request.upscaler, photo, folder)
            else:
                self._pool.run(width * height, cut_with_lanczos, photo, folder)
        return TiledPicture(folder, deque(range(resolved.work.tiles)), resolved.work.tiles)

    def forget(self, job: Job, index: int | None = None) -> None:
        """One picture's tiles, or those of all."""
        if index is None:
            job.tiled.clear()
            remove_folder(self._root / job.id)
        elif tiled := job.tiled.pop(index, None):
            remove_folder(tiled.folder.path)


class Piece(NamedTuple):
    """What a worker draws at one time: a picture, or one tile of it."""

    job: Job
    picture: int
    resolved: Resolved
    tiled: TiledPicture | None = None
    tile: int = 0

    def task_from(self, task: Draw) -> Draw:
        """Each tile has noise of its own, or one pattern would repeat across the picture."""
        if not self.tiled:
            return task
        assert isinstance(task.inputs, TiledInputs)
        inputs = tile_inputs(task.inputs, self.tile, self.tiled.folder.read(self.tile))
        seed = int(np.random.SeedSequence([task.seed, self.tile]).generate_state(1)[0])
        return replace(task, inputs=inputs, seed=seed)

    def tell(self, update: Update) -> None:
        """Tiles are counted in the place of steps."""
        if isinstance(update, Progress):
            update = replace(update, picture=self.picture)
            if (tiled := self.tiled) and tiled.drawn < tiled.tiles:
                update = replace(update, stage=TILES, done=tiled.drawn, total=tiled.tiles)
            elif tiled:
                update = Progress("Joining the tiles", picture=self.picture)
        self.job.emit(update)

    def keep_tile(self, drawn: Image.Image) -> bool:
        assert self.tiled is not None
        with explaining_the_disk("A tile could not be stored"):
            self.tiled.folder.replace(self.tile, drawn)
        return True
