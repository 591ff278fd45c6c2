"""The first pass of an upscale, with a model."""

import torch

from shardstudio.events import Progress, meter
from shardstudio.imaging import tiles
from shardstudio.imaging.io.reading import read_picture
from shardstudio.runtime import devices, upscalers
from shardstudio.worker.service import Channel, Service


class Enlarger(Service):
    def start(self, channel: Channel) -> OSError | None:
        """The disk's error goes back as it is, since a full one holds the queue."""
        setup = self._setup
        channel.send(Progress("Loading the upscaler"))
        model = upscalers.load_upscaler(setup.model)
        devices.activate(setup.host, [setup.card])
        devices.limit_memory(setup.host, {setup.card: setup.limit_bytes})
        model.to(torch.device(setup.host.device(setup.card)))
        picture, size = tiles.colours_of(read_picture(setup.photo)), setup.folder.tiling.size
        enlarged = upscalers.enlarged(model, picture, size, meter(channel.send, "Enlarging"))
        try:
            setup.folder.cut(enlarged)
        except OSError as error:
            return error
        return None
