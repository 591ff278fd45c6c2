"""Writes the profiles that ship with the app. `make profiles` runs it."""

from app.planning import profile_store
from app.planning.profile import Profile, Subject
from app.worker.tracing import layouts, shipping, trace


def trace_aloud(subject: Subject) -> Profile:
    print(subject.class_name, subject.dtype, flush=True)
    return trace(subject)


profiles = shipping.catalog_profiles(trace_aloud)
shapes = {design: layouts.layout(design) for design in shipping.catalog_designs()}
profile_store.ship(profiles, shapes, shipping.configs_of(profiles))
print(f"{profile_store.SHIPPED}: {len(profiles)} profiles")
