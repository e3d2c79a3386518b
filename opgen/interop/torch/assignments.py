"""The assignments of a compiled function, which Dynamo puts off until its graph ends."""

from collections.abc import Iterable

import torch
from torch._dynamo import symbolic_convert

from opgen.language.reads import COLLECTIONS, Read


@torch.compiler.disable
def overwrite(reads: Iterable[Read]) -> bool:
    """Whether the code that Dynamo has read so far assigns to one of these values. A spec would see the old one."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:  # after a graph break
        return False
    effects = translator.output.side_effects
    stored = effects.store_attr_mutations
    names = {name for variable, attributes in stored.items() if variable.source for name in attributes}

    def overwritten(read: Read) -> bool:
        if type(read.owner) is dict and "__builtins__" in read.owner:  # a module's globals
            return read.key in names
        variable = effects.id_to_variable.get(id(read.owner))
        if variable is None or not effects.is_modified(variable):
            return False
        keys = read.key if isinstance(read.key, frozenset) else [read.key]
        return isinstance(read.owner, COLLECTIONS) or not stored.get(variable, {}).keys().isdisjoint(keys)

    return any(map(overwritten, reads))
