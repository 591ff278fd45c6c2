"""Builds networks without weights, for their layouts and their profiles."""

from shardstudio.events import meter
from shardstudio.models.shapes import Shapes
from shardstudio.planning.cost.profile import Profile
from shardstudio.runtime.tracing.tracer import layout, trace
from shardstudio.worker.service import Channel, Service


class Builder(Service):
    def start(self, channel: Channel) -> list[Shapes]:
        return [layout(design) for design in self._setup.designs]


class Tracer(Service):
    def start(self, channel: Channel) -> list[Profile]:
        profiles, report = [], meter(channel.send, "Measuring the models")
        for subject in self._setup.subjects:
            profiles.append(trace(subject))
            report(len(profiles), len(self._setup.subjects))
        return profiles
