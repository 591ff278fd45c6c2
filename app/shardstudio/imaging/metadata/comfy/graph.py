"""The nodes in ComfyUI's `prompt` chunk, with each input joined to its true source.

Only nodes that are known by name to hand things on are passed. What any other does with its inputs
cannot be told. A walk along the links ends in any graph.
"""

import functools
import json
import math
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_MOST_LETTERS, _MOST_NODES, _MOST_INPUTS = 8 * 2**20, 5000, 1000
_MOST_DEPTH, _MOST_TEXT_LETTERS = 60, 2**20
# Each gives out its one input.
_CONSTANT = re.compile(
    r"Reroute|Primitive(Int|Float|Boolean|String|StringMultiline)|PreviewAny|Seed \(rgthree\)"
    r"|easy (int|float|string|boolean|seed|positive|negative)|(Int|Float|String|Cfg) Literal"
    r"|(INT|Float|String|BOOL)Constant|Impact(Int|Float|Boolean)|Text Multiline|ttN text"
    r"|CR (Text|Prompt Text|Seed)|Seed Generator|(Sampler|Scheduler|Checkpoint) Selector"
)
# The input that each gives out, of several.
_GIVEN_OUT = {"ShowText|pysssss": "text", "ImpactWildcardProcessor": "populated_text"}
_PIPE = ("model", "clip", "vae", "positive", "negative")
_CONTEXT = (
    *("", *_PIPE, "latent", "images", "seed", "steps", "step_refiner", "cfg", "ckpt_name"),
    *("sampler", "scheduler", "clip_width", "clip_height", "text_pos_g", "text_pos_l"),
    *("text_neg_g", "text_neg_l", "mask", "control_net"),
)
# What each output of a bundling node is. An empty name is the whole bundle.
_OUTPUTS = {
    **{
        f"Context{kind}{size} (rgthree)": _CONTEXT
        for kind in ("", " Switch", " Merge")
        for size in ("", " Big")
    },
    **dict.fromkeys(("ToBasicPipe", "EditBasicPipe"), ("",)),
    "FromBasicPipe": _PIPE,
    "FromBasicPipe_v2": ("", *_PIPE),
}


@dataclass(eq=False, repr=False)
class Node:
    class_type: str
    values: dict[str, Any] = field(default_factory=dict)
    links: dict[str, "Node"] = field(default_factory=dict)
    slots: dict[str, int] = field(default_factory=dict)  # which output each link takes

    def has(self, *names: str) -> bool:
        return any(name in self.values or name in self.links for name in names)

    def source(self, *names: str) -> "Node | None":
        return next((self.links[name] for name in names if name in self.links), None)


def read_nodes(text: str) -> list[Node]:
    """Empty if the text is not such a graph. Python's parser takes the NaN that ComfyUI writes."""
    try:
        graph = json.loads(text) if len(text) <= _MOST_LETTERS else None
    except (ValueError, RecursionError):
        return []
    if not isinstance(graph, dict) or len(graph) > _MOST_NODES:
        return []
    nodes = {
        key: Node(entry["class_type"])
        for key, entry in graph.items()
        if isinstance(entry, dict)
        and isinstance(entry.get("class_type"), str)
        and isinstance(entry.get("inputs"), dict)
        and len(entry["inputs"]) <= _MOST_INPUTS
    }
    for key, node in nodes.items():
        for name, value in graph[key]["inputs"].items():
            match value:
                case [str() | int() as source, int(slot)] if str(source) in nodes:
                    node.links[name], node.slots[name] = nodes[str(source)], slot
                case _:
                    node.values[name] = value
    return list(nodes.values())


def upstream(starts: Iterable[Node], skipped: Collection[str] = ()) -> Iterator[Node]:
    """These nodes and all that feed them, nearest first, but not through ``skipped`` inputs."""
    waiting = deque(starts)
    seen = set(waiting)
    while waiting:
        yield (node := waiting.popleft())
        for name, source in node.links.items():
            if name not in skipped and source not in seen:
                seen.add(source)
                waiting.append(source)


@dataclass(frozen=True)
class _Output:
    node: Node
    slot: int


@dataclass(frozen=True)
class _Bundle:
    """``rest`` is a node that is not known, which may hold any other field."""

    fields: dict[str, Any]
    rest: _Output | None = None


def rewire(nodes: list[Node]) -> None:
    """A value that is handed on becomes the input's own."""
    tracer = _Tracer()
    traced = [(node, name, tracer.input(node, name)) for node in nodes for name in node.links]
    for node, name, source in traced:
        if isinstance(source, _Output):
            node.links[name], node.slots[name] = source.node, source.slot
        elif not isinstance(source, _Bundle):
            del node.links[name], node.slots[name]
            if source is not None:
                node.values[name] = source


class _Tracer:
    """A source is an _Output, a _Bundle, a plain value, or None for nothing."""

    def __init__(self) -> None:
        self._sources: dict[_Output, Any] = {}
        self._depth = 0
        self._bundle = functools.cache(self._new_bundle)

    def input(self, node: Node, name: str) -> Any:
        if name not in node.links:
            return node.values.get(name)
        output = _Output(node.links[name], node.slots[name])
        if output not in self._sources and self._depth < _MOST_DEPTH:
            self._sources[output] = output  # which ends a cycle
            self._depth += 1
            self._sources[output] = self._source(output)
            self._depth -= 1
        return self._sources.get(output, output)

    def _source(self, output: _Output) -> Any:
        node, kind = output.node, output.node.class_type
        if kind in _OUTPUTS:
            return self._from_bundle(output)
        if kind == "ResolutionSelector":
            return self._selected_side(output)
        if output.slot != 0:
            return output
        names = sorted({*node.values, *node.links} - {"control_after_generate"})
        if _CONSTANT.fullmatch(kind[:99]) and len(names) == 1:
            return self.input(node, names[0])
        if kind in _GIVEN_OUT and node.has(_GIVEN_OUT[kind]):
            return self.input(node, _GIVEN_OUT[kind])
        if kind in ("ComfySwitchNode", "ComfySoftSwitchNode"):
            return self._switched(output)
        if kind == "ConditioningAverage":
            share = self.input(node, "conditioning_to_strength")
            if share in (0, 1):
                return self.input(node, "conditioning_to" if share else "conditioning_from")
        if kind == "Any Switch (rgthree)":
            sources = (self.input(node, name) for name in names if name.startswith("any_"))
            return next((source for source in sources if source not in (None, _Bundle({}))), None)
        if kind == "StringConcatenate":
            texts = [self.input(node, name) for name in ("string_a", "delimiter", "string_b")]
            if (
                all(isinstance(text, str) for text in texts)
                and sum(map(len, texts)) < _MOST_TEXT_LETTERS
            ):
                return "".join(texts)
        return output

    def _selected_side(self, output: _Output) -> Any:
        """The width or the height. Custom nodes of this name have other inputs."""
        node = output.node
        inputs = {name: self.input(node, name) for name in (*node.values, *node.links)}
        match {"multiple": 8} | inputs:
            case {
                "aspect_ratio": str(shape),
                "megapixels": int() | float() as megapixels,
                "multiple": int(multiple),
                **others,
            } if others.keys() <= {"preview"} and 0 < megapixels <= 256 and 0 < multiple <= 256:
                if output.slot in (0, 1) and (sides := re.match(r"([1-9]\d?):([1-9]\d?) ", shape)):
                    ratio = int(sides[1 + output.slot]) / int(sides[2 - output.slot])
                    return round(math.sqrt(megapixels * 2**20 * ratio) / multiple) * multiple
        return output

    def _switched(self, output: _Output) -> Any:
        node = output.node
        branches = [name for name in ("on_false", "on_true") if node.has(name)]
        if len(branches) == 1 and node.class_type == "ComfySoftSwitchNode":
            return self.input(node, branches[0])
        if isinstance(is_on := self.input(node, "switch"), bool):
            return self.input(node, "on_true" if is_on else "on_false")
        return output

    def _from_bundle(self, output: _Output) -> Any:
        names, bundle = _OUTPUTS[output.node.class_type], self._bundle(output.node)
        if not 0 <= output.slot < len(names):
            return output
        if not (name := names[output.slot]):
            return bundle
        return bundle.fields.get(name, output if bundle.rest else None)

    def _new_bundle(self, node: Node) -> _Bundle:
        names = sorted(n for n in node.links if re.fullmatch(r"base_ctx|ctx_\d+|basic_pipe", n))
        bases = [
            base for name in names if (base := self.input(node, name)) not in (None, _Bundle({}))
        ]
        fields: dict[str, Any] = {}
        rest = None
        # A switch takes the first that holds anything. In a merge, the later ones win.
        for base in bases[:1] if " Switch" in node.class_type else bases:
            if not isinstance(base, _Bundle):
                base = _Bundle({}, base if isinstance(base, _Output) else None)
            fields = dict(base.fields) if base.rest else fields | base.fields
            rest = base.rest or rest
        own = {name: self.input(node, name) for name in _CONTEXT if name and node.has(name)}
        return _Bundle(fields | {n: s for n, s in own.items() if s is not None}, rest)
