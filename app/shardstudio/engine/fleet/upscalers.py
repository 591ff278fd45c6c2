"""Runs an upscaling model on a GPU, between two pictures, in what the loaded models leave free."""

from pathlib import Path

from shardstudio.checkpoints.hub.sources import local_path
from shardstudio.engine.fleet.fleet import Fleet
from shardstudio.engine.fleet.processes import WorkerFailed, ask_once
from shardstudio.engine.queue.job import Job
from shardstudio.errors import StudioError
from shardstudio.imaging.tiles import TileFolder
from shardstudio.protocol import Enlarge


def run_upscaler(fleet: Fleet, job: Job, model: str, photo: Path, folder: TileFolder) -> None:
    """If it runs out of memory there, they are unloaded. Raises OSError if the disk is full."""
    file = local_path(model).absolute()

    def unwanted() -> bool:
        return job.outcome is not None

    while True:
        with fleet.at_rest(job.hardware, unwanted) as (host, room_bytes):
            card = max(room_bytes, key=room_bytes.__getitem__)
            setup = Enlarge(file, photo, folder, host, card, room_bytes[card])
            seconds, virtual = fleet.hang_seconds, host.backend == "vgpu"
            try:
                if error := ask_once(setup, seconds, job.emit, unwanted, virtual=virtual):
                    raise error
                return
            except WorkerFailed as failed:
                if failed.failure.kind != "memory":
                    raise
        if not fleet.deployments:
            raise StudioError(
                f"GPU {card} ran out of memory for {file.name}. Close other programs that use it, "
                "or choose a smaller upscaler."
            )
        fleet.unload(list(fleet.deployments))
