"""A class of network as files hold it. Checkpoints and LoRAs are both read through this."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardstudio.models.shapes import Config, Shapes

# From a layer's path in the model to its name in some files, or None. It also gets the layout.
Naming = Callable[[str, Shapes], str | None]
# Where a file holds a class: each prefix, with what the shapes under it tell of the configuration.
Found = Iterable[tuple[str, Config]]

# The order of the layers that one layer of a file holds. Any other comes after these.
_STACKED = [*(re.compile(rf"(to_|add_|\.){n}(_proj)?$") for n in "qkv"), re.compile(r"\.gate")]


class Origin(NamedTuple):
    """Where one layer of a model lies in a file."""

    name: str
    rows: tuple[range, ...]  # of the file's layer, which may hold several of the model's
    total_rows: int


class Blocks(NamedTuple):
    """Those of a network's blocks whose matrices can stay quantised on a card."""

    lists: tuple[tuple[str, str], ...] = ()  # each one's path in the model, and its name in files
    # Patterns of a weight's name, in the model or in a file. The default matches nothing.
    modulation: str = "(?!)"  # those that may stay in host memory
    embeddings: str = "(?!)"  # a header cannot tell them from linear layers
    # From a configuration, the sides of the largest matrix, the network's width first.
    largest_matrix: Callable[[Config], tuple[int, int]] | None = None

    def holding(self, name: str) -> str | None:
        """The path of the block that holds a layer, from its name in a file or in the model."""
        for path, in_files in self.lists:
            if found := re.match(rf"(?:{re.escape(path)}|{re.escape(in_files)})\.(\d+)\b", name):
                return f"{path}.{found[1]}"
        return None


@dataclass(frozen=True)
class NetworkClass:
    name: str  # in diffusers or transformers
    find: Callable[[Shapes], Found] = lambda shapes: ()
    namings: tuple[Naming, ...] = ()
    tied: tuple[tuple[str, str], ...] = ()  # each layer with the one whose weight it shares
    swapped_halves: tuple[str, ...] = ()  # a file's layers whose two halves of rows change places
    lora_prefixes: tuple[str, ...] = ()  # beside those that its component has in every family
    # In words, the releases that load, if its blocks can stay quantised on a card.
    quantised_releases: str | None = None
    blocks: Blocks = field(default_factory=Blocks)
    # Its configuration in a single file, from a like network's and from what the shapes tell.
    settings: Callable[[Config, Config], Config] = lambda template, told: {**template, **told}
    # Why a lone file with fitting shapes cannot be used. It follows the file's name, and is told
    # from that name, the shapes, and whether a tensor starts with zeros.
    fault: Callable[[str, Shapes, Callable[[str], bool]], str | None] = lambda *_: None

    def origins(self, layout: Shapes) -> dict[str, list[Origin]]:
        """By the path of each layer, the names that it may have. Its own comes first."""
        rows = {key.rpartition(".")[0]: shape[0] for key, shape in layout.items() if shape}
        found = {path: [Origin(path, (range(count),), count)] for path, count in rows.items()}
        for naming in self.namings:
            sharing = defaultdict(list)
            for path in rows:
                if (name := naming(path, layout)) and name != path:
                    sharing[name].append(path)
            for name, paths in sharing.items():
                start, total = 0, sum(rows[path] for path in paths)
                for path in sorted(paths, key=_place):
                    own: tuple[range, ...] = (range(start, start + rows[path]),)
                    if name in self.swapped_halves:
                        own = range(total // 2, total), range(total // 2)
                    found[path].append(Origin(name, own, total))
                    start += rows[path]
        return found


def _place(path: str) -> int:
    places = (index for index, pattern in enumerate(_STACKED) if pattern.search(path))
    return next(places, len(_STACKED))
