"""Planners whose missing profiles are traced in this process, which has torch already."""

from app.planning import Planner, profile_store
from app.worker.tracing import trace


def profiles(subjects):
    for subject in subjects:
        if not profile_store.find(subject):
            profile_store.keep(subject, trace(subject))
    return [profile_store.find(subject) for subject in subjects]


def planner(stack, work, host, hardware):
    return Planner(stack, work, host, hardware, profiles)
