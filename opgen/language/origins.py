"""Which lines of a spec made each of its values. It is for reading only, and no digest depends on it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType

from opgen.ir.nodes import Node, walk

Line = tuple[CodeType, int]


@dataclass(frozen=True, eq=False)
class Origins:
    """The nodes are as the spec made them. `lines` has, for those that were tensors, each of the user's frames."""

    lines: Mapping[Node, Sequence[Line]]
    names: Mapping[Node, str]
    outputs: Mapping[str, Node]
    requires: Sequence[Node]

    def of(self, root: Node, others: Container[Node] = ()) -> set[Line]:
        """The lines that made a value and its unnamed parts, but for those in `others`."""

        def own(node: Node) -> bool:
            return node is root or not (node in self.names or node in others)

        parts = walk([root], lambda node: node.args if own(node) else ())
        return {line for part in parts if own(part) and (part.args or part.holes) for line in self.lines.get(part, ())}

    def by_name(self) -> dict[str, set[Line]]:
        """Values that share a name share their lines."""
        used, found = set(walk([*self.outputs.values(), *self.requires])), dict[str, set[Line]]()
        conditions = {node for node in walk(self.requires) if node.dtype == "bool"}  # a gather makes the same ones
        for name, node in (*((name, node) for node, name in self.names.items()), *self.outputs.items()):
            if node in used:
                found.setdefault(name, set()).update(self.of(node, conditions))
        return found
