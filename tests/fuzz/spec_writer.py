"""Writes a random spec as source text, with inputs for it. Every choice comes from the `random.Random` it is given."""

import math
from dataclasses import dataclass

import numpy as np

from opgen.ir import dtypes

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 100, 128, 257, 768, 1030, 4097, 17000)
SIZES += (2048, 12288)  # rows of several warps, and rows that fill a multiprocessor
MOST_ELEMENTS = 60_000

UNARY = (
    "og.tanh({0})",
    "og.sigmoid({0})",
    "og.softplus({0})",
    "og.log_sigmoid({0})",
    "og.silu({0})",
    "og.gelu({0})",
    "og.relu({0})",
    "og.abs({0})",
    "og.sin(og.tanh({0}))",
    "og.cos(og.tanh({0}))",
    "og.erf({0})",
    "og.exp(og.tanh({0}))",
    "og.exp2(-og.abs({0}))",
    "og.expm1(og.tanh({0}))",
    "og.log(1 + {0} * {0})",
    "og.log2(2 + og.tanh({0}))",
    "og.log1p({0} ** 2)",
    "og.sqrt({0} ** 2 + 1)",
    "og.rsqrt({0} ** 2 + 0.5)",
    "og.where({0} > 0.3, og.sqrt({0}), {0})",
    "og.clip({0}, -0.55, 0.8)",
    "og.stop_gradient({0}) * 0.5 + {0}",
    "-{0}",
    "{0} * scale",
    "{0} / 3 - (scale + 1) ** 2",
    "og.tanh({0}) ** 3",
    "halved({0})",
    "og.tan(og.tanh({0}))",
    "og.asin(0.9 * og.tanh({0}))",
    "og.acos(0.9 * og.tanh({0}))",
    "og.atan({0})",
    "og.sinh(og.tanh({0}))",
    "og.cosh(og.tanh({0}))",
    "og.erfc({0})",
    "og.lgamma(3.5 + og.tanh({0}))",
    "og.digamma(3 + 2.5 * og.tanh({0}))",
    "og.grad(lambda u: og.sigmoid(u) * {0})({0})",
)
BINARY = (
    "{0} + {1}",
    "{0} - {1}",
    "{0} * {1}",
    "{0} * {1} + {0}",
    "{0} / (1 + {1} ** 2)",
    "og.maximum({0}, {1} + 0.37)",
    "og.minimum({0}, 0.61 - {1})",
    "og.where({1} > 0.21, {0}, 0)",
    "og.where({0} < {1} + 0.43, {0}, og.tanh({1}))",
    "og.sigmoid({0}) ** og.tanh({1})",
    "{0} * {0} - {1} * {1}",
    "({0} / (2 + og.abs({1}))) ** 3",
    "og.where({0} * {1} > 0.23, 0 - {0}, {1} + 0.0)",
    "og.atan2({0}, 1.5 + og.tanh({1}))",
    "og.hypot({0}, 1.5 + og.tanh({1}))",
    "og.logaddexp({0}, {1})",
)
REDUCTIONS = ("sum", "sum", "mean", "mean", "var", "max", "min", "logsumexp", "norm")
ALONG_ROWS = (
    "og.softmax({0}, {1})",
    "og.log_softmax({0}, {1})",
    "{0} - og.mean({0}, {1})",
    "({0} - og.mean({0}, {1})) * og.rsqrt(og.var({0}, {1}) + 0.01)",
    "{0} / og.max(og.abs({0}) + 0.25, {1})",
    "og.softmax({0} * scale, {1})",
    "{0} * og.rsqrt(og.mean({0} * {0}, {1}) + 0.1)",
    "og.sigmoid({0}) / og.sum(og.sigmoid({0}), {1})",
    "og.where(og.any({0} > 1.1, {1}), {0}, -{0})",
    "og.flip({0}, {1})",
    "og.grad(lambda u: og.logsumexp(u, {1}))({0})",
)
PRELUDE = """from typing import Annotated

import opgen as og


@og.custom_gradient
def halved(x):
    return x * 0.5, lambda dy: (dy / 2,)


"""


@dataclass
class Variable:
    name: str
    axes: tuple[str, ...]


class SpecWriter:
    def __init__(self, random, products=False):
        """With `products`, the spec has a value that outgrows its inputs, which may all have one half dtype."""
        self.random = random
        self.rng = np.random.default_rng(random.randrange(1000))
        self.dots = tuple(
            random.choice((1, 2, 3, 5, 37, 0 if random.random() < 0.3 else 9)) for _ in range(random.randint(0, 2))
        )
        self.sizes = {"...": max(math.prod(self.dots), 1)}
        self.wide = random.random() < 0.5
        self.half = random.choice((None, "bfloat16", "float16")) if products and not self.wide else None
        self.most = 48 if products else 10**9  # of an axis, so that there is room for a product's
        self.lines, self.parameters, self.inputs, self.floats = [], [], {}, []
        named = [self.new_axis(self.fitting_size(list(self.sizes), self.most)) for _ in range(random.randint(1, 3))]
        self.dynamic = [axis for axis in named if random.random() < 0.2]
        self.run_time = set(self.dynamic)
        first = named[:]
        if random.random() < 0.85:
            first.insert(0 if random.random() < 0.8 else random.randint(0, len(first)), "...")
        self.float_input(first)
        for _ in range(random.randint(0, 2)):
            self.float_input(self.some(first, shuffle=random.random() < 0.15))
        moves = [self.unary] * 3 + [self.binary] * 5 + [self.reduce, self.along_row] * 3
        moves += [self.gather, self.scatter, self.top_k, self.shift, self.split, self.merge, self.restack, self.rename]
        moves += [
            self.slice_and_join,
            self.dot,
            self.scan,
            self.running_sum,
            self.mask,
            self.draw,
            self.product,
            self.require,
            self.argmax,
            self.roll,
            self.sort,
            self.float8,
            self.running,
            self.window,
            self.sample,
            *(self.beside, self.broadcast) * 2,
            self.taps,
            self.flagged_scan,
        ]
        if products:
            self.widen_and_narrow(moves)
        for _ in range(random.randint(*((0, 2) if products else (1, 8)))):
            random.choice(moves)(self.pick())
        others = [v for v in self.floats[1:-1] if not products or self.volume(v.axes) <= self.volume(first)]
        self.outputs = list({v.name: v for v in [self.floats[-1], *self.some(others)[:1]]}.values())

    @property
    def source(self):
        returns = [f'Annotated[og.Float, "{" ".join(output.axes)}"]' for output in self.outputs]
        parameters = "".join(f"    {parameter},\n" for parameter in self.parameters)
        header = f"@og.op(dynamic={self.dynamic})\ndef fuzzed(\n{parameters}"
        header += "    scale: float = 0.7,\n    key: og.Key | None = None,\n"
        body = [*self.lines, f"return {', '.join(output.name for output in self.outputs)},"]
        return f"{PRELUDE}{header}) -> tuple[{', '.join(returns)}]:\n" + "".join(f"    {line}\n" for line in body)

    # Choices

    def some(self, items, shuffle=False):
        chosen = [item for item in items if self.random.random() < 0.6]
        return self.random.sample(chosen, len(chosen)) if shuffle else chosen

    def pick(self):
        return self.floats[-1] if self.random.random() < 0.65 else self.random.choice(self.floats)

    def volume(self, axes):
        return math.prod(self.sizes[axis] for axis in set(axes))

    def fitting_size(self, beside, most=10**9):
        return self.random.choice(
            [n for n in SIZES if n == 1 or (n <= most and n * self.volume(beside) <= MOST_ELEMENTS)]
        )

    def new_axis(self, size):
        self.sizes[name := f"a{len(self.sizes)}"] = size
        return name

    def axis_of(self, x, static=False, most=10**9):
        axes = [a for a in x.axes if a != "..." and self.sizes[a] <= most and not (static and a in self.run_time)]
        return self.random.choice(axes) if axes else None

    def shape(self, axes):
        return tuple(size for axis in axes for size in (self.dots if axis == "..." else [self.sizes[axis]]))

    def parameter(self, kind, axes, array):
        name = f"x{len(self.inputs)}"
        self.parameters.append(f'{name}: Annotated[og.{kind}, "{" ".join(axes)}"]')
        self.inputs[name] = np.asarray(array)
        return Variable(name, tuple(axes))

    def float_input(self, axes, spread=1.0):
        dtype = "float64" if self.wide and not self.inputs else self.random.choice(dtypes.FLOATS[: 3 + self.wide])
        dtype = self.half or dtype
        values = np.asarray(spread * self.rng.standard_normal(self.shape(axes))).astype(dtypes.to_numpy(dtype))
        self.floats.append(self.parameter("Float", axes, values))
        return self.floats[-1]

    def int_input(self, axes, low, high):
        fitting = [name for name in dtypes.INTS if dtypes.int_range(name)[1] >= high and (low >= 0 or name[0] == "i")]
        return self.parameter(
            "Int", axes, self.rng.integers(low, high, self.shape(axes)).astype(self.random.choice(fitting))
        )

    def define(self, expression, axes):
        self.floats.append(Variable(f"v{len(self.lines)}", tuple(dict.fromkeys(axes))))
        self.lines.append(f"{self.floats[-1].name} = {expression}")
        return self.floats[-1]

    def spelled(self, axes):
        return "(" + "".join("..., " if axis == "..." else f"{axis!r}, " for axis in axes) + ")"

    def without(self, x, *axes):
        return [axis for axis in x.axes if axis not in axes]

    def swapped(self, x, old, *new):
        return [each for axis in x.axes for each in (new if axis == old else [axis])]

    # Moves. Each adds a line, unless its operand has no axis that suits it.

    def unary(self, x):
        self.define(self.random.choice(UNARY).format(x.name), x.axes)

    def binary(self, x):
        y = self.random.choice(self.floats)
        if self.volume(x.axes + y.axes) <= MOST_ELEMENTS:
            longer, shorter = sorted((x.axes, y.axes), key=len, reverse=True)
            self.define(self.random.choice(BINARY).format(x.name, y.name), longer + shorter)

    def reduce(self, x):
        over = [axis for axis in self.some(x.axes) or x.axes[-1:] if axis != "..." or 0 not in self.dots]
        if over:
            self.define(f"og.{self.random.choice(REDUCTIONS)}({x.name}, {self.spelled(over)})", self.without(x, *over))

    def beside(self, x):
        """Scales by the reduction of another input along an axis of its own."""
        rows = [axis for axis in x.axes[: self.random.randint(0, len(x.axes))] if axis in self.floats[0].axes]
        axis = self.new_axis(self.fitting_size(rows, 300))
        if self.random.random() < 0.7:
            self.dynamic.append(axis)
            self.run_time.add(axis)
        other = self.float_input(self.anywhere(rows, axis)).name
        self.define(f"{x.name} * og.{self.random.choice(REDUCTIONS)}({other}, {axis!r})", x.axes)

    def broadcast(self, x):
        """Only the backward reduces the new axis, which so has a run-time size."""
        axis = self.new_axis(self.fitting_size(x.axes, 100))
        other = self.float_input(self.anywhere([a for a in self.some(x.axes) if a in self.floats[0].axes], axis))
        self.define(f"{x.name} * {other.name}", self.anywhere(x.axes, axis))

    def anywhere(self, axes, new):
        place = self.random.choice((len(axes), self.random.randint(0, len(axes))))
        return [*axes[:place], new, *axes[place:]]

    def taps(self, x):
        if axis := self.axis_of(x):
            tap = self.new_axis(self.random.choice((2, 4, 9)))
            channels = [a for a in self.without(x, axis, "...")[-1:] if a in self.floats[0].axes]
            weights = f"enumerate(og.unstack({self.float_input([*channels, tap]).name}, {tap!r}))"
            self.define(f"og.silu(sum(w * og.shift({x.name}, {axis!r}, 2 - n) for n, w in {weights}))", x.axes)

    def flagged_scan(self, x):
        source = self.floats[0]  # an input, so that no rounding decides a flag
        if (time := self.axis_of(source, most=130)) and set(x.axes) == set(source.axes):
            flag = self.random.choice(
                ("c[0] | (x[1] > 1.1)", "c[0] ^ (x[1] > 0.6)", "(c[0] | (x[1] > 0.6)) & (x[1] > -1.1)")
            )
            value = self.random.choice(("c[1] + x[0] / 8", "og.where(c[0], c[1] / 2, 0) + x[0]"))
            step = f"lambda c, x: (({flag}, {value}), og.where({flag}, {value}, 0.5))"
            reverse = self.random.random() < 0.4
            self.define(
                f"og.scan({step}, (False, 0.25), ({x.name}, {source.name}), {time!r}, None, {reverse})[1]", x.axes
            )

    def along_row(self, x):
        if over := x.axes[-1:] if self.random.random() < 0.6 else self.some(x.axes):
            self.define(self.random.choice(ALONG_ROWS).format(x.name, self.spelled(over)), x.axes)

    def product(self, x):
        if axis := self.axis_of(x, most=130):
            self.define(f"og.prod(1 + 0.2 * og.tanh({x.name}), {axis!r})", self.without(x, axis))

    def gather(self, x):
        if axis := self.axis_of(x):
            rest = self.without(x, axis)
            slot = [axis] if self.random.random() < 0.15 else self.some([self.new_axis(self.fitting_size(rest, 300))])
            dots = ["..."] * ("..." in self.floats[0].axes and self.volume([*rest, *slot, "..."]) <= MOST_ELEMENTS)
            ids = self.int_input(list(dict.fromkeys(self.some(dots + rest) + slot)), -1, self.sizes[axis] + 1)
            self.define(f"og.gather({x.name}, {axis!r}, {ids.name}, fill=0.5)", [*ids.axes, *rest])

    def window(self, x):
        """Sums or pools the neighbours of each position, along one or two axes."""
        value, axes, taps = x.name, list(x.axes), []
        for axis in dict.fromkeys(filter(None, (self.axis_of(x), self.axis_of(x)))):
            count, stride, step = (self.random.choice(each) for each in ((2, 3, 9), (1, 1, 2, 3, -1), (1, 1, -1, 2)))
            if count * self.volume(axes + taps) <= MOST_ELEMENTS:
                taps.append(self.new_axis(count))
                tap, start = f"og.arange(og.axis({taps[-1]!r}, {count}))", self.random.randint(-3, 3)
                value = f"og.gather({value}, {axis!r}, {stride} * og.arange({axis!r}) + {step} * {tap} + {start}, 0.5)"
        if taps:
            windows = self.define(value, axes + taps)
            form = self.random.choice(("og.sum({0} * {1}, {2})", "og.max({0} + {1}, {2})", "{0}"))
            weight = self.float_input(taps).name if form != "{0}" else ""
            self.define(form.format(windows.name, weight, self.spelled(taps)), axes + taps * (form == "{0}"))

    def sample(self, x):
        """Picks points by two coordinates."""
        first, second = self.axis_of(x), self.axis_of(x)
        if first != second:
            rest = self.without(x, first, second)
            points = [*self.some(rest), self.new_axis(self.fitting_size(self.without(x, first), 300))]
            rows, columns = (self.int_input(points, -1, self.sizes[axis] + 1).name for axis in (first, second))
            picked = f"og.tanh(og.gather({x.name}, {first!r}, {rows}, fill=0.5))"
            self.define(f"og.gather({picked}, {second!r}, {columns}, fill=0.25)", [*points, *rest])

    def scatter(self, x):
        over = self.some(x.axes)
        kept = self.without(x, *over)
        targets = [
            a for a in self.floats[0].axes if a != "..." and a not in kept and self.volume([*kept, a]) <= MOST_ELEMENTS
        ]
        if over and targets:
            into = self.random.choice(targets)
            ids = self.int_input(
                [a for a in x.axes if a in over or self.random.random() < 0.7], -1, self.sizes[into] + 1
            )
            form = self.random.choice(("og.scatter_add({})", "og.scatter_add({})", "og.sigmoid(og.scatter_max({}))"))
            self.define(form.format(f"{x.name}, {ids.name}, {self.spelled(over)}, {into!r}"), [*kept, into])

    def top_k(self, x):
        if axis := self.axis_of(x):
            k = min(self.random.choice((1, 2, 3, 8, 20)), self.sizes[axis])
            slot = self.new_axis(k)
            self.define(f"og.top_k({x.name}, {axis!r}, {k}, {slot!r})[0]", self.swapped(x, axis, slot))

    def sort(self, x):
        if axis := self.axis_of(x):
            self.define(f"og.sort({x.name}, {axis!r}, {self.random.random() < 0.5})[0]", x.axes)

    def float8(self, x):
        kind, name = self.random.choice((("Float8E4M3", "float8_e4m3fn"), ("Float8E5M2", "float8_e5m2")))
        if set(x.axes) <= set(self.floats[0].axes):
            stored = self.parameter(
                kind, x.axes, dtypes.rounded(np.asarray(self.rng.standard_normal(self.shape(x.axes))), name)
            )
            self.define(f"{x.name} * og.cast({stored.name} * 1.37, og.{kind})", x.axes)

    def argmax(self, x):
        source = self.floats[0]  # an input, whose ties no rounding decides
        if (axis := self.axis_of(x)) in source.axes and self.volume(x.axes + source.axes) <= MOST_ELEMENTS:
            ids = f"og.{self.random.choice(('argmax', 'argmin'))}({source.name}, {axis!r})"
            self.define(f"og.gather({x.name}, {axis!r}, {ids})", self.without(source, axis) + self.without(x, axis))

    def shift(self, x):
        if axis := self.axis_of(x):
            self.define(
                f"og.shift({x.name}, {axis!r}, {self.random.randint(-4, 4)}, {self.random.choice((0, 1.5))})", x.axes
            )

    def roll(self, x):
        if axis := self.axis_of(x):
            by_row = self.random.random() < 0.3
            n = self.int_input(self.some(self.without(x, axis)), -9, 9).name if by_row else self.random.randint(-9, 9)
            self.define(f"og.roll({x.name}, {axis!r}, {n})", x.axes)

    def running(self, x):
        if axis := self.axis_of(x, most=130):
            words = ("og.cumprod(1 + 0.2 * og.tanh({0}), {1!r})", "og.cummax({0}, {1!r})")
            self.define(self.random.choice(words).format(x.name, axis), x.axes)

    def split(self, x):
        if axis := self.axis_of(x, static=True):
            size = self.sizes[axis]
            factor = self.random.choice([n for n in range(1, min(size, 64) + 1) if size % n == 0])
            outer, inner = (self.new_axis(n) for n in self.random.sample((factor, size // factor), 2))
            parts = f"{outer}={self.sizes[outer]}, {inner}=None"
            self.define(f"og.split({x.name}, {axis!r}, {parts})", self.swapped(x, axis, outer, inner))

    def merge(self, x):
        axes = [axis for axis in x.axes if axis != "..." and axis not in self.run_time]
        if len(axes) > 1:
            pair = self.random.sample(axes, 2)
            whole = self.new_axis(self.volume(pair))
            self.define(f"og.merge({x.name}, {self.spelled(pair)}, {whole!r})", [*self.without(x, *pair), whole])

    def restack(self, x):
        if axis := self.axis_of(x, static=True, most=6):
            picks = [self.random.randrange(self.sizes[axis]) for _ in range(self.random.randint(1, 3))]
            parts = [self.random.choice(UNARY).format(f"og.unstack({x.name}, {axis!r})[{n}]") for n in picks]
            new = self.new_axis(len(picks))
            self.define(f"og.stack([{', '.join(parts)}], {new!r})", self.swapped(x, axis, new))

    def rename(self, x):
        if axis := self.axis_of(x):
            twin = self.new_axis(self.sizes[axis])
            self.run_time |= {twin} if axis in self.run_time else set()
            self.define(f"og.rename({x.name}, {axis}={twin!r})", self.swapped(x, axis, twin))

    def slice_and_join(self, x):
        if axis := self.axis_of(x, static=True):
            size = self.sizes[axis]
            start = self.random.choice((0, size // 2, self.random.randrange(size)))
            part = self.new_axis(size - start)
            cut = self.define(f"og.slice({x.name}, {axis!r}, {start}, None, {part!r})", self.swapped(x, axis, part))
            if self.random.random() < 0.5:
                joined = self.new_axis(2 * (size - start))
                self.define(
                    f"og.concat([{cut.name}, og.tanh({cut.name})], {part!r}, {joined!r})", self.swapped(x, axis, joined)
                )

    def dot(self, x):
        if axis := self.axis_of(x):
            rest = self.without(x, axis)
            out = self.new_axis(self.fitting_size(x.axes, 128))
            axes = [a for a in rest if a != "..." and a in self.floats[0].axes and self.random.random() < 0.3]
            weight = self.float_input(axes + self.random.sample([axis, out], 2), self.sizes[axis] ** -0.5)
            self.define(f"og.dot({x.name}, {weight.name}, {axis!r})", [*rest, out])

    def widen_and_narrow(self, moves):
        """A product, a sum over pairs or a scan's outer product; some work on it; and what reduces it again."""
        x = self.floats[0]
        axis, kind = self.axis_of(x), self.random.choice(("product", "product", "pairs", "state"))
        out = self.new_axis(
            self.random.choice([n for n in (1, 7, 20, 50) if n == 1 or n * self.volume(x.axes) <= MOST_ELEMENTS][-3:])
        )
        if self.random.random() < 0.2:
            self.dynamic.append(out)
            self.run_time.add(out)
        rest = self.without(x, axis)
        if kind == "state" and (time := self.axis_of(Variable("", tuple(rest)))):
            v = self.float_input([*rest, out])
            cell = self.random.choice(("0.5 * h + k * v", "og.sigmoid(k) * h + k * v", "og.tanh(h + k * v)"))
            if self.random.random() < 0.3:
                cell = f"og.where(v > 1.1, 0, {cell})"
            step = f"lambda h, kv: (lambda k, v: (lambda new: (new, og.dot(new, k, {axis!r})))({cell}))(*kv)"
            lengths = self.int_input(self.some(self.without(x, axis, time)), 0, self.sizes[time] + 1).name
            options = f"{self.random.choice((lengths, None))}, {self.random.random() < 0.4}"
            if self.random.random() < 0.3:  # with a small carry that scales the large one's keys
                inner, step = (
                    step,
                    "lambda c, kv: (lambda n: (lambda h, y: ((h, n), y))(*step(c[0], (n * kv[0], kv[1]))))",
                )
                self.lines.append(f"step = {inner}")
                step += "(0.5 * c[1] + og.tanh(kv[0]))"
                self.lines.append(
                    f"(last, _), ys = og.scan({step}, (0.25, 0.5), ({x.name}, {v.name}), {time!r}, {options})"
                )
                self.lines.append("state = last, ys")
            else:
                self.lines.append(f"state = og.scan({step}, 0.25, ({x.name}, {v.name}), {time!r}, {options})")
            self.define("state[0]", [*self.without(x, time), out])
            self.define("state[1]", v.axes)
            return
        weight = self.float_input(self.random.sample([axis, out], 2), self.sizes[axis] ** -0.5)
        pairs = self.random.choice(("og.mean(({0} - {1}) ** 2, {2!r})", "og.norm({0} - {1}, {2!r})"))
        form = pairs if kind == "pairs" else "og.dot({0}, {1}, {2!r})"
        self.define(form.format(x.name, weight.name, axis), [*rest, out])
        for _ in range(self.random.randint(0, 3)):
            self.random.choice(moves)(self.floats[-1])
        wide = self.floats[-1]
        if out in wide.axes and self.random.random() < 0.7:
            rest = self.without(wide, out)
            if self.random.random() < 0.5 and self.volume([*rest, axis]) <= MOST_ELEMENTS and axis not in rest:
                self.define(f"og.dot({wide.name}, {weight.name}, {out!r})", [*rest, axis])
            else:
                labels = self.int_input(rest, 0, self.sizes[out]).name
                self.define(f"og.logsumexp({wide.name}, {out!r}) - og.gather({wide.name}, {out!r}, {labels})", rest)
        else:
            self.reduce(wide)
        if self.floats[-1].axes and self.random.random() < 0.4:
            self.define(f"og.sum({self.floats[-1].name}, {self.spelled(self.floats[-1].axes)}) / 64", ())

    def mask(self, x):
        if axis := self.axis_of(x):
            limit = self.int_input(self.some(self.without(x, axis)), 0, self.sizes[axis] + 1)
            self.define(f"og.where(og.arange({axis!r}, of={x.name}) < {limit.name}, {x.name}, 0)", x.axes)

    def draw(self, x):
        coarse, fine = (f"og.uniform(key, {self.spelled(axes)})" for axes in (self.some(x.axes), x.axes))
        self.define(
            f"og.where({coarse} < 0.3, 0, {x.name}) + {fine}",
            x.axes,
        )

    def require(self, x):
        if "..." in x.axes and self.sizes["..."] > 8:
            self.lines.append(f"og.require({self.int_input(['...'], 0, 12).name} > 0)")

    def scan(self, x):
        time = self.axis_of(x, most=48)
        if not time:
            return
        rest = self.without(x, time)
        inner = self.axis_of(Variable("", tuple(rest)), static=True, most=260)
        cells = ["h * 0.5 + x", "og.tanh(h * x) + 0.1 * x", "og.sigmoid(x) * h + og.uniform(key, ())", "halved(h) + x"]
        cells += ["og.where(x < -1, 0, 0.9 * h) + x", "og.where(x < 0, h, x - h / 2)", "h + og.sigmoid(x) * (x - h)"]
        if inner and inner in self.floats[0].axes:
            twin = self.new_axis(self.sizes[inner])
            weight = self.float_input([inner, twin], self.sizes[inner] ** -0.5)
            mixing = f"og.dot(og.rename(h, {inner}={twin!r}), {weight.name}, {twin!r})"
            cells += [f"og.tanh({mixing} + x)"] * 3 + [
                f"og.softmax(h + x, {inner!r})",
                f"x + og.shift(h, {inner!r}, 1) / 2",
            ]
        batch = [axis for axis in self.some(rest) if axis != inner]
        lengths = self.int_input(batch, 0, self.sizes[time] + 1).name if self.random.random() < 0.5 else None
        step = f"lambda h, x: (lambda new: (new, new * {self.random.choice('1hx')}))({self.random.choice(cells)})"
        start = self.random.choice(("0.25", f"og.mean({x.name}, {time!r})"))
        name = f"s{len(self.lines)}"
        self.lines.append(
            f"{name} = og.scan({step}, {start}, {x.name}, {time!r}, {lengths}, {self.random.random() < 0.4})"
        )
        self.define(f"{name}[0]", rest)
        self.define(f"{name}[1]", x.axes)

    def running_sum(self, x):
        last = Variable("", x.axes[-1:])
        if time := self.axis_of(last if self.random.random() < 0.8 else x, most=768):
            rest = self.without(x, time)
            lengths = self.int_input(self.some(rest), 0, self.sizes[time] + 1).name
            options = f"{self.random.choice((lengths, None))}, {self.random.random() < 0.4}"
            step = f"lambda h, x: ({self.random.choice(('h + x', 'h - x', 'x * x + h'))},) * 2"
            name = f"s{len(self.lines)}"
            self.lines.append(f"{name} = og.scan({step}, 0.25, {x.name} / 8, {time!r}, {options})")
            self.define(f"{name}[0]", rest)
            self.define(f"{name}[1]", x.axes)
