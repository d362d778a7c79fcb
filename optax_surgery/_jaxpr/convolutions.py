"""Computes a convolution's stacked kernel gradient as matrix products.

JAX writes a kernel's gradient as a convolution whose window is the whole image, and
under `vmap` gives it a group for each row. A CPU runs that several times more slowly
than a product for each position of the kernel.
"""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._jaxpr.graphs import Equation

# Each position is a product to compile, and a copy of the pixels that it reads.
_MOST_POSITIONS = 25
# As a multiple of the operands' size. Strided layers and first layers stay under it.
_MOST_COPIED = 2


def is_kernel_gradient(equation: Equation) -> bool:
    """Whether it is shaped like one that gains. Any such can be `as_products`."""
    if equation.operation != "conv_general_dilated":
        return False
    params, result = equation.params, equation.outputs[0].aval
    image, window = (x.aval for x in equation.inputs)
    image_axes, window_axes, result_axes = params["dimension_numbers"]
    positions = math.prod(result.shape[i] for i in result_axes[2:])
    pixels = math.prod(window.shape[i] for i in window_axes[2:])
    copied = positions * pixels * math.prod(image.shape[i] for i in image_axes[:2])
    return (
        params["feature_group_count"] > 1 == params["batch_group_count"]
        and positions <= min(pixels - 1, _MOST_POSITIONS)
        and 0 < copied <= _MOST_COPIED * (image.size + window.size)
    )


def as_products(equation: Equation, image: jax.Array, window: jax.Array) -> jax.Array:
    params, result = equation.params, equation.outputs[0].aval
    image_axes, window_axes, result_axes = params["dimension_numbers"]
    rows = params["feature_group_count"]

    # To `[rows, examples, *pixels, channels]`.
    image = image.transpose(*image_axes[1:], image_axes[0])
    image = image.reshape(rows, len(image) // rows, *image.shape[1:])
    window = window.transpose(*window_axes[1:], window_axes[0])
    window = window.reshape(*window.shape[:-1], rows, window.shape[-1] // rows)
    window = jnp.moveaxis(window, -2, 0)

    gaps = [(*x, n - 1) for x, n in zip(params["padding"], params["lhs_dilation"])]
    none = 0, 0, 0
    image = lax.pad(image, jnp.zeros((), image.dtype), [none, none, *gaps, none])
    summed = tuple(range(1, image.ndim - 1))
    steps = params["window_strides"], params["rhs_dilation"], window.shape[2:-1]

    def product(position: tuple[int, ...]) -> jax.Array:
        pixels = (
            slice(i * stride, i * stride + (length - 1) * dilation + 1, dilation)
            for i, stride, dilation, length in zip(position, *steps)
        )
        return lax.dot_general(
            image[:, :, *pixels],
            window,
            ((summed, summed), ((0,), (0,))),
            precision=params["precision"],
            preferred_element_type=result.dtype,
        )

    shape = [result.shape[i] for i in result_axes]
    products = list(map(product, itertools.product(*map(range, shape[2:]))))
    joined = jnp.stack(products).transpose(2, 1, 3, 0).reshape(shape)
    return joined.transpose([result_axes.index(i) for i in range(result.ndim)])
