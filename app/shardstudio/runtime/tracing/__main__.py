"""Writes the profiles that ship with the app. `make profiles` runs it."""

from shardstudio.planning.cost import profile_store
from shardstudio.planning.cost.profile import Profile, Subject
from shardstudio.runtime.tracing import shipping
from shardstudio.runtime.tracing.tracer import layout, trace


def trace_aloud(subject: Subject) -> Profile:
    print(subject.class_name, subject.dtype, flush=True)
    return trace(subject)


profiles = shipping.catalog_profiles(trace_aloud)
shapes = {design: layout(design) for design in shipping.catalog_designs()}
profile_store.ship(profiles, shapes, shipping.configs_of(profiles))
print(f"{profile_store.SHIPPED}: {len(profiles)} profiles")
