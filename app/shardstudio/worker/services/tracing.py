"""Builds networks without weights, for their layouts and their profiles."""

from shardstudio.events import meter
from shardstudio.models.shapes import Shapes
from shardstudio.planning.cost.profile import Profile
from shardstudio.protocol import Outline, Trace
from shardstudio.runtime.tracing import layouts, trace
from shardstudio.worker.service import Channel, Service


class Builder(Service):
    def __init__(self, setup: Outline) -> None:
        self._designs = setup.designs

    def start(self, channel: Channel) -> list[Shapes]:
        return [layouts.layout(design) for design in self._designs]


class Tracer(Service):
    def __init__(self, setup: Trace) -> None:
        self._subjects = setup.subjects

    def start(self, channel: Channel) -> list[Profile]:
        profiles, report = [], meter(channel.send, "Measuring the models")
        for subject in self._subjects:
            profiles.append(trace(subject))
            report(len(profiles), len(self._subjects))
        return profiles
