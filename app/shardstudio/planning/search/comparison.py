"""Each strategy's estimate for one request, beside that for the fastest card alone."""

from typing import Any

from shardstudio.planning.plan import Plan, cards_of
from shardstudio.planning.report import estimates, table
from shardstudio.planning.search.planner import Planner
from shardstudio.units import seconds_text, step_text

HEADINGS = "gain over one GPU", "a step", "one picture", "each of a batch"


class Comparison:
    def __init__(self, planner: Planner) -> None:
        self._host = planner.host
        self._prefer = planner.hardware.prefer
        self._one_card = planner.on_one_card()
        self.outcomes = planner.compare()

    def gain(self, plan: Plan) -> float | None:
        """In the time that `auto` aims to cut. None if one card cannot run the job."""
        alone = self._one_card
        return alone.seconds(self._prefer) / plan.seconds(self._prefer) if alone else None

    def gain_text(self, plan: Plan) -> str:
        if len(self._host.cards) == 1:
            return ""
        if not self._one_card:
            return "It would not run on one GPU."
        (card,) = cards_of(self._one_card.groups[0])
        return (
            f"An estimated {self.gain(plan):.2f}x the speed of GPU {card} alone, which would take "
            f"{seconds_text(self._one_card.seconds(self._prefer))} a picture"
            f"{', with the VAE in tiles' * self._one_card.tile_vae}."
        )

    def cells(self, plan: Plan) -> tuple[str, ...]:
        """One for each of HEADINGS."""
        gain = self.gain(plan)
        times = map(seconds_text, (plan.picture_seconds, plan.batch_seconds))
        first = (f"{gain:.2f}x" if gain else "-") + ", tiled" * plan.tile_vae
        return first, step_text(plan.step_seconds), *times

    @property
    def basis(self) -> str:
        source = "measured on these GPUs" if self._host.measured else "assumed"
        corrected = ", and corrected by earlier jobs" * bool(self._host.corrections)
        text = f"Times are estimates, from speeds that are {source}{corrected}."
        if len(self._host.cards) > 2:
            text += " In the table, each strategy has every GPU that it can use."
        if any(isinstance(plan, Plan) and plan.tile_vae for plan in self.outcomes.values()):
            text += " Tiles change the picture, so auto takes them only if nothing else fits."
        return text

    def as_text(self, chosen: Plan) -> str:
        if len(self._host.cards) == 1:
            return ""
        outcomes = self.outcomes.items()
        rows = [(name, *self.cells(plan)) for name, plan in outcomes if isinstance(plan, Plan)]
        refusals = [f"{name}: {reason}" for name, reason in outcomes if isinstance(reason, str)]
        figures = table([("strategy", *HEADINGS), *rows])
        return "\n".join([self.gain_text(chosen), "", figures, *refusals, self.basis])

    def as_json(self, chosen: Plan) -> dict[str, Any]:
        return {
            "gain_over_one_gpu": self._rounded_gain(chosen),
            "strategies": {name: self._entry(outcome) for name, outcome in self.outcomes.items()},
        }

    def _entry(self, outcome: Plan | str) -> dict[str, Any]:
        if isinstance(outcome, str):
            return {"fits": False, "reason": outcome}
        return {
            "fits": True,
            "tile_vae": outcome.tile_vae,
            "gain_over_one_gpu": self._rounded_gain(outcome),
            **estimates(outcome),
        }

    def _rounded_gain(self, plan: Plan) -> float | None:
        gain = self.gain(plan)
        return gain and round(gain, 2)
