"""The documents that were merged into one agent's settings, and which of them a key came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce

from tiny_harness.config.document import Location, Table, is_list, is_table, override, value_at
from tiny_harness.config.variables import Expansion


@dataclass(frozen=True, repr=False)
class Layer:
    label: str
    document: Table
    expansions: Mapping[Location, Expansion] = field(default_factory=dict[Location, Expansion])

    def has(self, location: Location) -> bool:
        """A key that an empty variable unsets counts too."""
        return location in self.expansions or value_at(self.document, location) is not None


@dataclass(frozen=True)
class Source:
    label: str
    """The file that has the key. For a table that several files have, all of them."""
    location: Location
    """Where it is in that file."""
    expansion: Expansion | None = None


@dataclass(frozen=True)
class Layers:
    """The deepest base is first. Then come the files that extend it, and then the overrides."""

    layers: tuple[Layer, ...] = ()

    def plus(self, layer: Layer) -> "Layers":
        return Layers((*self.layers, layer))

    @cached_property
    def merged(self) -> Table:
        return reduce(override, (layer.document for layer in self.layers), dict[str, object]())

    @property
    def secrets(self) -> set[str]:
        expansions = (each for layer in self.layers for each in layer.expansions.values())
        return {secret for each in expansions for secret in each.secrets}

    def defaulted(self, location: Location, value: str) -> set[str]:
        """The variables whose defaults gave a key its value."""
        expansions = filter(None, (layer.expansions.get(location) for layer in self.layers))
        return {name for each in expansions if each.text == value for name in each.defaulted}

    def source_of(self, location: Location) -> Source | None:
        """A key that no file has comes from those that have its table."""
        # A list comes whole from one file, except that peers merge by id.
        is_item = [isinstance(part, int) and location[:n] != ("agents",) for n, part in enumerate(location)]
        places = [(layer, self._within(layer, location)) for layer in reversed(self.layers)]
        for depth in range([*is_item, True].index(True), 0, -1):
            having = [(layer, at) for layer, at in places if layer.has(at[:depth])]
            if having:
                layer, place = having[0]
                if not is_table(value_at(layer.document, place[:depth])):
                    return Source(layer.label, place, layer.expansions.get(place))
                own, *bases = dict.fromkeys(layer.label for layer, _ in having)
                return Source(f"{own} with {' and '.join(bases)}" if bases else own, place)
        return None

    def _within(self, layer: Layer, location: Location) -> Location:
        """A peer's number in the merged list is not its number in its own file."""
        peers = layer.document.get("agents")
        if location[:1] != ("agents",) or len(location) < 2 or not is_list(peers):
            return location
        peer = value_at(self.merged, location[:2])
        ids, wanted = [value_at(each, ("id",)) for each in peers], value_at(peer, ("id",))
        by_id = ids.index(wanted) if wanted and wanted in ids else len(peers)
        return ("agents", next((n for n, each in enumerate(peers) if each is peer), by_id), *location[2:])
