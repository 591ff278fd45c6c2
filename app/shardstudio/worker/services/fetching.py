"""Downloads in a process of its own, which a cancel can end at once."""

from shardstudio.checkpoints.hub.download import download
from shardstudio.events import meter
from shardstudio.protocol import Fetch
from shardstudio.worker.service import Channel, Service


class Fetcher(Service):
    def __init__(self, setup: Fetch) -> None:
        self._parts = setup.parts

    def start(self, channel: Channel) -> None:
        download(self._parts, meter(channel.send, "Downloading"))
