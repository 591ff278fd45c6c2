"""Planners whose missing profiles are traced in this process, which has torch already."""

from shardstudio.planning import Planner
from shardstudio.planning.cost import profile_store
from shardstudio.runtime.tracing.tracer import trace


def profiles(subjects):
    for subject in subjects:
        if not profile_store.find(subject):
            profile_store.keep(subject, trace(subject))
    return [profile_store.find(subject) for subject in subjects]


def planner(stack, work, host, hardware):
    return Planner(stack, work, host, hardware, profiles)
