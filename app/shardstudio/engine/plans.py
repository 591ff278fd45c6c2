"""Plans that are asked for without a job: by ``plan``, the API and the page."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from shardstudio import pipelines
from shardstudio.checkpoints.hub.download import download_bytes
from shardstudio.engine.intake.resolve import Chosen, Resolved, Resolver
from shardstudio.errors import DoesNotFit
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import upright_size
from shardstudio.pipelines.pipeline import no_map
from shardstudio.planning import Plan, Planner, report
from shardstudio.planning.advice import Advice
from shardstudio.planning.report import Comparison
from shardstudio.requests.options import PictureSource
from shardstudio.requests.tasks import Example, Request, Values

_SQUARE = 16, 16
NO_PLAN = {
    "fits": True,
    "tiles": 0,
    "reason": "At strength 0 no tile is redrawn, so no model loads.",
}


def subject(
    resolver: Resolver,
    task: str,
    values: Values,
    owner: bool = True,
    *,
    typical: bool = False,
    map_models: Mapping[str, str] | None = None,
) -> Resolved:
    """A request resolved as a job's would be, with stand-ins for the pictures that it lacks.

    ``typical`` also adds the optional ones that such a job usually has.
    """
    request_type = pipelines.request_type(task)
    values = resolver.with_default_model(task, values, owner)
    request = request_type(**request_type.with_examples(values, _stand_in(_SQUARE)))
    chosen = resolver.choose(request, owner)
    side = chosen.stack.native_size
    stand_in = _stand_in(_shape_of_pictures(request, values) or (side, side))
    if typical:
        values = chosen.pipeline.typical(values, stand_in)
    request = request_type(**request_type.with_examples(values, stand_in))
    return resolver.resolve(request, owner, no_map, map_models)


def recommended(resolver: Resolver, task: str, values: Values, owner: bool) -> Chosen:
    """With the model's values for those left open. Unlike a subject, it need not fit the limits."""
    request_type = pipelines.request_type(task)
    request = request_type(**request_type.with_examples(values, _stand_in(_SQUARE)))
    chosen = resolver.choose(request, owner)
    return replace(chosen, request=chosen.pipeline.complete(chosen.request, chosen.stack))


def _shape_of_pictures(request: Request, given: Values) -> Size | None:
    """A picture and its mask must have one shape, whichever of them is given."""
    for name, option in request.options().items():
        if option.is_picture and not option.is_list and given.get(name) is not None:
            return upright_size(getattr(request, name), name.replace("_", " "))
    return None


def square_stand_in() -> PictureSource:
    return _stand_in(_SQUARE)("")


def _stand_in(shape: Size) -> Example:
    """Two white quarters on a diagonal: as a mask, it reaches every edge, inverted or not."""
    quarters = Image.frombytes("L", (2, 2), bytes([255, 0, 0, 255]))
    return lambda name: quarters.resize(shape, Image.Resampling.NEAREST)


def outcome(planner: Planner) -> Plan | str:
    try:
        return planner.plan()
    except DoesNotFit as error:
        return str(error)


def download_size(planner: Planner) -> int:
    of_the_stack = download_bytes(planner.stack, planner.parameters)
    return of_the_stack + sum(planner.work.download_bytes.values())


def as_json(planner: Planner, plan: Plan | str) -> dict[str, Any]:
    """What `plan --json` prints and the API answers."""
    answer = report.as_json(plan, planner.host, planner.budgets, planner.hardware.strategy)
    advice = Advice(planner, plan if isinstance(plan, Plan) else None)
    if isinstance(plan, Plan):
        answer |= Comparison(planner, plan).as_json(plan)
        answer["notes"] += advice.notes
    fast = advice.with_int8
    answer["with_int8"] = fast and {"strategy": fast.strategy, **report.estimates(fast)}
    return answer | {"download_bytes": download_size(planner), "tiles": planner.work.tiles}
