"""The nodes in ComfyUI's `prompt` chunk, and walks along their links that end in any graph."""

import json
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_MOST_LETTERS, _MOST_NODES, _MOST_INPUTS = 8 * 2**20, 5000, 1000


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
