"""Planners whose missing profiles are traced in this process, which has torch already."""

import threading

from shardstudio.engine.fleet.processes import WorkerFailed
from shardstudio.planning import Planner
from shardstudio.planning.cost import profile_store
from shardstudio.protocol import Trace
from shardstudio.runtime.tracing.tracer import trace
from shardstudio.worker.main import failure_of
from shardstudio.worker.service import Channel
from shardstudio.worker.services.tracing import Builder, Tracer


def profiles(subjects):
    for subject in subjects:
        if not profile_store.find(subject):
            profile_store.keep(subject, trace(subject))
    return [profile_store.find(subject) for subject in subjects]


def answer(question, *_, **__):
    """What a worker would."""
    service = Tracer if isinstance(question, Trace) else Builder
    try:
        return service(question).start(Channel(lambda _: None, threading.Event()))
    except Exception as error:
        raise WorkerFailed(failure_of(error, [])) from None


def planner(stack, work, host, hardware):
    return Planner(stack, work, host, hardware, profiles)
