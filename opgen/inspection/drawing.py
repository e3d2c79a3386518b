"""Graphs in Graphviz's language."""

import json
from collections.abc import Iterator, Mapping

from opgen.ir.graph import Graph
from opgen.ir.nodes import Node, Op, ordered
from opgen.ir.printer import formula


def to_dot(graphs: Mapping[str, Graph]) -> str:
    """One picture, with a box around each graph under its title."""
    lines = [f"digraph {_quoted(next(iter(graphs.values())).name)} {{", '    node [fontname="monospace", shape=box];']
    for title, graph in graphs.items():
        lines += [f"    subgraph cluster_{title} {{", f"        label={_quoted(title)};"]
        lines += [f"        {line};" for line in _statements(title, graph)] + ["    }"]
    return "\n".join([*lines, "}"])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _label(node: Node, graph: Graph) -> str:
    text = str(node.attr) if node.op is Op.REDUCE else node.op.value if node.args else formula(node, {})
    text += f" over {', '.join(map(str, node.over))}" if node.args and node.over else ""
    text = f"{graph.names[node]} = {text}" if node.args and node in graph.names else text
    return text + (f"\n[{', '.join(map(str, ordered(node.axes)))}]" if node.axes else "")


def _statements(title: str, graph: Graph) -> Iterator[str]:
    ids = {node: f"{title}_{number}" for number, node in enumerate(graph.nodes())}
    for node, name in ids.items():
        shape = "box" if node.args else "ellipse" if node.op in (Op.INPUT, Op.SCALAR) else "plaintext"
        yield f"{name} [label={_quoted(_label(node, graph))}, shape={shape}]"
        yield from (f"{ids[arg]} -> {name}" for arg in node.args)
    ends = [*zip((port.name for port in graph.outputs), graph.values), *(("require", c) for c in graph.requires)]
    for number, (label, value) in enumerate(ends):
        yield f"{title}_out{number} [label={_quoted(label)}, shape=ellipse, peripheries=2]"
        yield f"{ids[value]} -> {title}_out{number}"
