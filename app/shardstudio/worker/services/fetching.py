"""Downloads in a process of its own, which a cancel can end at once."""

from shardstudio.checkpoints.hub.download import download
from shardstudio.events import meter
from shardstudio.worker.service import Channel, Service


class Fetcher(Service):
    def start(self, channel: Channel) -> None:
        download(self._setup.parts, meter(channel.send, "Downloading"))
