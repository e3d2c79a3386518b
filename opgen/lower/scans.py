"""A scan within one kernel: its carries stay in registers, and one loop takes the steps in order."""

from collections.abc import Callable, Iterable, Sequence

from opgen.ir import build
from opgen.ir.naming import readable
from opgen.ir.nodes import Node, Op, Scan
from opgen.ir.plan import resolve
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Array, variable
from opgen.lower.cleanup import hoist_offsets
from opgen.lower.expressions import ZERO, Apply, Const
from opgen.lower.reductions import Run, Sink
from opgen.lower.statements import For
from opgen.lower.values import Values
from opgen.passes import tuning

SAVING = "Save for the backward, if there is to be one"


class Scanner:
    def __init__(self, values: Values, need: Callable[[Iterable[Node]], None], run: Run) -> None:
        self.values, self.code, self.positions, self.need, self.run = values, values.code, values.positions, need, run

    def scan(self, loop: Node, sinks: Sequence[Sink]) -> None:
        """`sinks` store something at each step."""
        code, values, scan = self.code, self.values, Scan.of(loop)
        self.need((scan.lengths, *scan.initial))
        carries = [self._copy(values.names_of(hole), hole, start) for hole, start in zip(scan.holes, scan.initial)]
        for hole, carry in zip(scan.holes, carries):
            values.keep(hole, carry)
        length = values.at(scan.lengths, {})
        if scan.lengths.bounds and scan.lengths.bounds[0] < 0:
            length = Apply(Op.MAXIMUM, (length, Const(0, length.type)), length.type)
        length = code.let(("length", "n_steps"), length, "int32")
        code.end_phase("The initial carries")
        name = readable(scan.time.name).partition("'")[0]
        counter = variable("step" if scan.reverse else (name, "step"), "int32")
        steps = For(counter, ZERO, length, expected=lambda case: (resolve(scan.time.size, case.sizes),) * 2)
        steps.serial = tuning.STEPS_AHEAD
        with code.looping(scan.time, steps):
            self.positions.start_at(
                scan.time, code.let((name, "now"), length - 1 - counter) if scan.reverse else counter
            )
            self.need((*scan.following, *(root for sink in sinks for root in sink.roots)))
            nexts = [self._following(carry, *pair) for carry, *pair in zip(carries, scan.holes, scan.following)]
            code.end_phase("One step")
            self.run(sinks)
            code.end_phase(SAVING)
            for carry, following in zip(carries, nexts):
                code.fill(carry, following.at)
            code.end_phase("The carries for the next step")
        if code.placement.tile_bits:  # its stores stand in branches, where an offset would be computed at each step
            parameters = [parameter.var for parameter in self.positions.parameters.declared.values()]
            hoist_offsets(code.scopes[-1].body, steps, parameters)
        code.end_phase(f"Scan along {name}{', in reverse' * scan.reverse}, up to the sequence's length")
        code.keep(loop, Array(counter))
        if sinks and scan.lengths is not build.size((scan.time,)):
            padding, values.past_length = variable((name, "step"), "int32"), True
            with code.looping(
                scan.time, For(padding, length, self.positions.parameters.size(scan.time), expected=lambda _: (0, 0))
            ):
                self.positions.start_at(scan.time, padding)
                self.run(sinks)
            values.past_length = False
            code.end_phase("Past its length, every step gives 0")

    def _copy(self, names: tuple[str, ...], hole: Node, value: Node) -> Array:
        code = self.code
        if not code.held(value.axes):
            return code.declare(names, type_of(hole), hole.axes, self.values.at(value, {}))
        return code.fill(code.declare(names, type_of(hole), hole.axes), lambda element: self.values.at(value, element))

    def _following(self, carry: Array, hole: Node, node: Node) -> Array:
        """A carry's next value, in registers that no other carry's update changes."""
        array = self.code.find(node)
        return array if array and node.op is not Op.HOLE else self._copy(carry.named("next_{}"), hole, node)
