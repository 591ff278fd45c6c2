"""``doctor``'s pictures: the demo models, sharded, against stock diffusers on one device."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from shardstudio.checkpoints import resolve
from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.deployment import Deployment
from shardstudio.engine.fleet.processes import Workers
from shardstudio.engine.helpers.small_models import ControlMaps
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import StudioError, without_secrets
from shardstudio.planning import Host, precision
from shardstudio.protocol import Baseline, Draw
from shardstudio.requests.tasks import Control, DrawRequest, InpaintRequest, Request
from shardstudio.settings import ASSETS, Settings

Line = tuple[str, bool]  # text, and whether it is sound
# In levels of 255, since cards of different kinds round differently. In half precision that can
# move an edge by a pixel, so the mean counts there, and otherwise the worst pixel.
_TOLERANCE = 2
_STEPS = 4


def demo_checks(settings: Settings, host: Host) -> Iterator[Line]:
    examples = ASSETS / "examples"
    control = Control(image=examples / "shapes.png")
    flux = DrawRequest(prompts=("a red circle",), steps=_STEPS, controls=(control,))
    inpaint = InpaintRequest(
        prompts=("red",),
        steps=_STEPS,
        image=examples / "scene.png",
        mask=examples / "scene-mask.png",
    )
    settings, host = replace(settings, demo=True, offer=()), host.selected(settings.hardware)
    half = "bfloat16" if precision.has_bfloat16(host) else "float16"
    yield from _Demo(settings, host, flux).checks("Flux ControlNet", half, "sequence", "tensor")
    yield from _Demo(settings, host, inpaint).checks("SDXL inpainting", "float16", "guidance")


class _Demo:
    def __init__(self, settings: Settings, host: Host, request: Request) -> None:
        self._settings, self._host = settings, host
        self._resolved = Resolver(settings).resolve(request, True, ControlMaps(settings).make)
        self._stack = resolve(self._resolved.selection)
        self._in_flight = min(3, len(host.cards) + 1)
        self._stock = functools.cache(self._draw_stock)

    def checks(self, title: str, half: str, *collectives: str) -> Iterator[Line]:
        count = len(self._host.cards)
        start = f"Demo {title} on {count} GPU{'s' * (count > 1)}"
        at_once = self._in_flight
        yield self._check(f"{start}, {at_once} pictures in flight", "stages", "float32", at_once)
        yield self._check(f"{start}, in {half}", "stages", half, 1)
        for collective in collectives if count > 1 and not self._host.no_collectives else ():
            yield self._check(f"Demo {title}, with {collective}", collective, "float32", 1)

    def _check(self, start: str, strategy: str, dtype: str, pictures: int) -> Line:
        try:
            sharded = self._draw_sharded(strategy, dtype, pictures)
            differences = np.abs(sharded - self._stock(dtype)[:pictures])
        except StudioError as error:
            return f"{start}: {without_secrets(str(error))}", False
        if dtype == "float32":
            worst = differences.max()
            return f"{start}: differs from one device by {worst} of 255", worst <= _TOLERANCE
        mean = differences.mean()
        return f"{start}: differs from one device by {mean:.2f} on average", mean <= _TOLERANCE

    def _draw_sharded(self, strategy: str, dtype: str, pictures: int) -> np.ndarray:
        hardware = replace(self._settings.hardware, strategy=strategy, dtype=dtype, reserve=0)
        plan = profiles.planner(self._stack, self._resolved.work, self._host, hardware).plan()
        plan = replace(plan, groups=plan.groups[:1])
        deployment = Deployment(self._resolved.selection, self._stack, self._host, hardware, plan)
        with contextlib.closing(deployment), ThreadPoolExecutor(pictures) as pool:
            deployment.load(self._settings.hang_seconds)
            draw = functools.partial(self._draw, deployment.groups[0])
            return np.stack(list(pool.map(draw, range(pictures))))

    def _draw_stock(self, dtype: str) -> np.ndarray:
        dtypes = dict.fromkeys(self._stack.networks, dtype)
        setup = Baseline("one-device", self._stack, self._host, dtypes)
        group = Workers([setup], self._settings.hang_seconds, virtual=self._host.backend == "vgpu")
        with contextlib.closing(group):
            group.started()
            seeds = range(self._in_flight if dtype == "float32" else 1)
            return np.stack([self._draw(group, seed) for seed in seeds])

    def _draw(self, group: Workers, seed: int) -> np.ndarray:
        resolved = self._resolved
        answers = group.run(Draw(resolved.inputs, resolved.request.prompts[0], seed)) or []
        return np.asarray(answers[0].image, dtype=int)
