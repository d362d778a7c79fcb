"""Small random programs that scan over layers, written as source from a seed.

A failure prints its program. To search further than the suite does, pass pytest
`-k random_programs --seeds 100:400`.
"""

import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_surgery as surgery
from tests.helpers import random_tree

POSITIONS = 2
# Some programs mix their layers or scan them twice. Their rows must be right too.
may_fall_back = pytest.mark.filterwarnings("ignore:.* is stacked for a scan, but")


@dataclasses.dataclass
class Program:
    """`source` defines `outputs(p, x)`: the losses of `rows` tasks on one input."""

    source: str = dataclasses.field(repr=False)
    shapes: dict
    rows: int
    width: int
    rows_are: str
    chunk_size: int | None

    def __post_init__(self):
        names = {"jax": jax, "jnp": jnp, "lax": lax, "doubled": doubled}
        exec(self.source, names)
        self.outputs = names["outputs"]
        self.params = jax.tree.map(lambda x: x / 2, random_tree(0, self.shapes))
        self.data = random_tree(1, (POSITIONS, self.width), (2 * self.rows,))
        self.task_ids = np.arange(2 * self.rows) // 2 % self.rows
        if self.rows_are == "examples":
            self.data, self.task_ids = self.data[::2], self.task_ids[::2]

    @property
    def tolerance(self):
        # A weighted pass rounds the sum to float16, and `jax.grad` each of its terms.
        return 4 * jnp.finfo(jnp.float16).eps if "float16" in self.source else 1e-4

    def task_losses(self, params, data):
        return jax.vmap(self.outputs, (None, 0))(params, data).mean(0)

    def example_loss(self, params, x):
        return self.outputs(params, x)[0]

    def lazy_rows(self, params, task_ids, data, prepare=lambda p: p, mean=lambda x: x):
        """On a mesh, `prepare` gathers the parameters, and `mean` is over devices."""
        options = {"lazy": True, "chunk_size": self.chunk_size}

        def task_losses(params):
            return mean(self.task_losses(prepare(params), data))

        def loss(params, x):
            return self.example_loss(prepare(params), x)

        if self.rows_are == "tasks":
            return surgery.value_and_task_grads(task_losses, **options)(params)[1]
        if self.rows_are == "examples":
            return surgery.value_and_example_grads(loss, **options)(params, data)[1]
        by_task = surgery.value_and_mixed_grads(loss, self.rows, **options)
        return by_task(params, task_ids, data)[1]

    def dense_rows(self):
        """One `jax.grad` for each row, on one device."""
        grad = jax.jit(jax.grad(lambda p, data, task: self.task_losses(p, data)[task]))
        rows = [
            grad(self.params, self.data, row)
            if self.rows_are == "tasks"
            else grad(self.params, self.data[self.task_ids == row], 0)
            for row in range(self.rows)
        ]
        return jax.tree.map(lambda *xs: np.stack(xs), *rows)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


class Writer:
    """Works back from the stack that a scan needs to parameters that can make it."""

    def __init__(self, seed):
        self.rng, self.shapes, self.lines = random.Random(seed), {}, []
        self.pick = self.rng.choice
        # Sizes often coincide, so that a mix-up of axes gives no error of shapes.
        self.rows, self.width = self.pick([2, 4]), self.pick([2, 3, 4])
        self.layers = self.pick([1, 2, 3, 4, 4, 6])

    def chance(self, probability):
        return self.rng.random() < probability

    def let(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def parameter(self, shape):
        alike = [name for name, other in self.shapes.items() if other == shape]
        name = (
            self.pick(alike) if alike and self.chance(0.2) else f"w{len(self.shapes)}"
        )
        self.shapes[name] = shape
        return f"p['{name}']"

    def array(self, shape, depth):
        """The name of an array that is up to `depth` operations from the parameters."""
        if not depth:
            return self.parameter(shape)
        operation = self.pick(OPERATIONS)
        # Seldom the first, where the layers tend to be: that ends in the fallback.
        axis = max(self.rng.choices(range(len(shape)), k=2))

        def operand(shape=shape):
            return self.array(tuple(shape), depth - 1)

        return self.let(operation(self, operand, shape, axis))

    def stack(self):
        return self.array((self.layers, self.width, self.width), self.rng.randrange(4))

    def body(self):
        """Of a scan. It may use a weight that all layers share, and yields a loss."""
        layer = self.pick(LAYERS)
        if self.chance(0.3):
            layer = f"({layer}) @ {self.parameter((self.width, self.width))}"
        return self.wrapped(f"lambda x, w: ({layer}, jnp.sin(x @ w).mean())")

    def wrapped(self, function):
        return self.pick(WRAPPERS).format(function)

    def scan(self, body, stack):
        reverse, unroll = self.chance(0.3), self.pick([1, 1, 1, 2, 3, True])
        return f"lax.scan({body}, x, {stack}, reverse={reverse}, unroll={unroll})"

    def run_layers(self, stack):
        body = self.let(self.body())
        if self.chance(0.3):
            outer = self.pick([n for n in range(1, 7) if self.layers % n == 0])
            body = self.let(self.wrapped(f"lambda x, w: {self.scan(body, 'w')}"))
            stack = f"{stack}.reshape({outer}, -1, {self.width}, {self.width})"
        run = self.let(self.wrapped(f"lambda x, w: {self.scan(body, 'w')}"))
        self.lines.append(f"x, ys = {run}(x, {stack})")
        if self.chance(0.3):
            self.lines.append("extra += ys.sum()")

    def program(self):
        self.lines.append("extra = 0")
        self.run_layers(stack := self.stack())
        if self.chance(0.3):
            self.run_layers(stack if self.chance(0.3) else self.stack())
        if self.chance(0.4):
            penalized = self.pick([stack, f"p['{self.pick(list(self.shapes))}']"])
            self.lines.append(f"extra += {self.pick(PENALTIES).format(penalized)} / 8")
        head = self.parameter((self.width, self.rows))
        self.lines.append(f"return jnp.sin(x @ {head} + extra).mean(0) + extra")
        source = "\n    ".join(["def outputs(p, x):", *self.lines])
        if self.chance(0.2):
            source += f"\noutputs = {self.wrapped('outputs')}"
        rows_are = self.pick(["examples", "examples", "tasks", "mixed"])
        chunk_size = self.pick([None] * 14 + [1, 3])
        return Program(source, self.shapes, self.rows, self.width, rows_are, chunk_size)


def random_program(seed):
    return Writer(seed).program()


LAYERS = [
    "x + jnp.tanh(x @ w)",
    "jnp.tanh(x @ w.T) + x * w[0]",
    "jnp.sin(jnp.tanh(x @ w) @ w) + x",
    "x + doubled(jnp.tanh(x @ w)) / 4",
    "x + lax.cond(w.sum() > 0, jnp.tanh, jnp.sin, x @ w)",
]
WRAPPERS = [
    *["{}"] * 4,
    "jax.jit({})",
    "jax.checkpoint({})",
    "jax.checkpoint({}, policy=jax.checkpoint_policies.dots_saveable)",
]
PENALTIES = [
    "jnp.sum({} ** 2)",
    "jnp.abs({}).mean()",
    "jnp.sqrt(1 + jnp.sum({} ** 2))",
    "jnp.sin({} * x[0, 0]).sum()",
    "jnp.cos({}[0]).sum()",
]

# Each writes an expression of `shape` from operands of the shapes that it asks for.
OPERATIONS = []
operation = OPERATIONS.append


def resized(shape, axis, *lengths):
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


@operation
def transpose(writer, operand, shape, axis):
    order = writer.rng.sample(range(len(shape)), len(shape))
    before = [shape[order.index(i)] for i in range(len(shape))]
    return f"{operand(before)}.transpose({order})"


@operation
def reshape(writer, operand, shape, axis):
    rest = math.prod(shape[axis:])
    first = writer.pick([n for n in range(1, rest + 1) if rest % n == 0])
    ending = writer.pick([(rest,), (first, rest // first)])
    return f"{operand((*shape[:axis], *ending))}.reshape({shape})"


@operation
def cast(writer, operand, shape, axis):
    through = writer.pick(["astype('float16')", "astype('complex64').real"])
    return f"{operand()}.{through}.astype('float32')"


@operation
def cut(writer, operand, shape, axis):
    start, stride = writer.pick([0, 1]), writer.pick([1, 1, 2])
    stop = start + stride * shape[axis]
    whole = operand(resized(shape, axis, stop + writer.pick([0, 1])))
    return f"lax.slice_in_dim({whole}, {start}, {stop}, {stride}, {axis})"


@operation
def split(writer, operand, shape, axis):
    parts = writer.pick([1, 2, 3])
    whole = operand(resized(shape, axis, parts * shape[axis]))
    halves = writer.let(f"jnp.split({whole}, {parts}, {axis})")
    return f"{halves}[0] + jnp.sin({halves}[-1])"


@operation
def concatenate(writer, operand, shape, axis):
    first = writer.rng.randrange(shape[axis])
    parts = [
        operand(resized(shape, axis, n)) for n in (first, shape[axis] - first) if n
    ]
    return f"jnp.concatenate([{', '.join(parts)}], {axis})"


@operation
def pad(writer, operand, shape, axis):
    before = writer.rng.randrange(shape[axis])
    widths = [(before * (i == axis), 0) for i in range(len(shape))]
    return f"jnp.pad({operand(resized(shape, axis, shape[axis] - before))}, {widths})"


@operation
def broadcast(writer, operand, shape, axis):
    return f"{operand()} * (1 + {operand(resized(shape, axis, 1))})"


@operation
def reduce(writer, operand, shape, axis):
    larger = operand(resized(shape, axis, 2, shape[axis]))
    return writer.pick([f"{larger}.mean({axis})", f"{larger}.take(1, {axis})"])


@operation
def low_rank(writer, operand, shape, axis):
    left, right = operand((*shape[:-1], 2)), operand((*shape[:-2], 2, shape[-1]))
    return f"{left} @ {right}"


@operation
def elementwise(writer, operand, shape, axis):
    forms = "jnp.tanh({0})", "-{0} / 3", "{0} ** 2", "jnp.where({0} > 0, {0}, {0} / 2)"
    return writer.pick([*forms, "doubled({0}) / 2"]).format(operand())


@operation
def normalize(writer, operand, shape, axis):
    x, over = operand(), writer.pick([axis, axis, None])
    return f"{x} * lax.rsqrt(1 + ({x} ** 2).sum({over}, keepdims=True))"


@operation
def reorder(writer, operand, shape, axis):
    forms = "jnp.flip({}, {})", "jnp.roll({}, 1, {})", "jnp.cumsum({}, {}) / 2"
    return writer.pick(forms).format(operand(), axis)


@operation
def call(writer, operand, shape, axis):
    return f"({writer.wrapped('lambda w: w + jnp.sin(w) / 2')})({operand()})"
