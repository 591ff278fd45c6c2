"""Small Flux models in this process, on plans that a test has changed."""

from dataclasses import replace

from shardstudio.checkpoints import Selection, resolve
from shardstudio.planning import Workload, assumed
from shardstudio.planning.cost.graph import Mode
from shardstudio.runtime.planned import PlannedPipeline
from shardstudio.settings import Hardware
from tests import jobs
from tests.planning import traced


class Flux:
    def __init__(self, models, nets=("plain",), cards=1, streams=False, mode=None, **hardware):
        """With ``streams``, every second block stays in host memory."""
        self.stack = resolve(Selection(str(models / "flux"), tuple(str(models / n) for n in nets)))
        host = assumed([2**28] * cards, "vgpu")
        hardware = Hardware(**{"strategy": "stages"} | hardware)
        work = Workload(32, 32, controls=len(nets))
        plan = traced.planner(self.stack, work, host, hardware).plan()
        blocks = [piece.name for piece in plan.pieces if piece.is_block][::2]
        rank = replace(plan.groups[0][0], streamed=frozenset(blocks if streams else ()))
        self.plan = replace(plan, groups=((rank,),), mode=Mode(**mode or {}))
        self.pipeline = PlannedPipeline(self.stack, self.plan, host, hardware)

    def start(self):
        """Returns what it sent."""
        updates = []
        self.pipeline.load(tell=updates.append)
        return updates

    def draw(self, prompt="a cat", seed=0, stop=None, **options):
        task = jobs.draw(jobs.flux(size=(32, 32), **options), self.stack, prompt, seed)
        return jobs.pixels(jobs.call(self.pipeline, task, stop=stop))


def started(models, **options):
    flux = Flux(models, **options)
    flux.start()
    return flux
