"""On a CPU, stacked kernel gradients are matrix products, with the same result."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import optax_surgery as surgery
from tests.helpers import assert_close, random_tree

LAST = "NHWC", "HWIO", "NHWC"


def convolution(strides, padding, **options):
    return lambda w, x: lax.conv_general_dilated(x, w, strides, padding, **options)


CASES = {
    "strided": ((3, 3, 2, 5), (2, 9, 8, 2), ((2, 2), "SAME", LAST, {})),
    "one example": ((2, 3, 1, 6), (1, 7, 8, 1), ((1, 2), "VALID", LAST, {})),
    "channels first": ((7, 2, 2, 2), (3, 2, 8, 9), ((2, 1), "SAME", None, {})),
    "1-d": ((4, 2, 3), (2, 2, 11), ((2,), [(3, -1)], None, {"rhs_dilation": (2,)})),
    "transposed": (
        (9, 1, 3),
        (2, 1, 6),
        ((1,), [(2, 1)], None, {"lhs_dilation": (2,)}),
    ),
}


def compare(layer, kernel, images, dtype="float32", tolerance=1e-5):
    """Returns how many grouped convolutions are left."""
    kernel, images = random_tree(0, kernel), random_tree(1, images, (3,))
    kernel, images = kernel.astype(dtype), images.astype(dtype)

    def loss(w, x):
        return jnp.sum(jnp.tanh(layer(w, x)).real)

    ours = jax.jit(lambda *x: surgery.value_and_example_grads(loss)(*x)[1][:])
    expected = jnp.stack([jax.grad(loss)(kernel, x) for x in images])
    assert ours(kernel, images).dtype == dtype
    assert_close(ours(kernel, images), expected, tolerance)
    text = ours.lower(kernel, images).as_text()
    return len(re.findall(r"feature_group_count = (?!1 )", text))


@pytest.mark.parametrize("name", CASES)
def test_kernel_gradients(name):
    kernel, images, (strides, padding, layout, options) = CASES[name]
    layer = convolution(strides, padding, dimension_numbers=layout, **options)
    assert compare(layer, kernel, images) == 0


def test_half_precision():
    layer = convolution((2, 2), "SAME", dimension_numbers=LAST)
    assert compare(layer, *CASES["strided"][:2], "bfloat16", 1e-2) == 0


def test_a_forward_convolution_of_the_same_shape():
    layer = convolution((1,), "VALID", feature_group_count=2)
    compare(layer, (6, 2, 7), (2, 4, 8))


def test_a_layer_that_would_take_many_copies_is_left_to_xla():
    layer = convolution((1, 1), "SAME", dimension_numbers=LAST)
    assert compare(layer, (3, 3, 4, 4), (2, 8, 8, 4)) == 1
