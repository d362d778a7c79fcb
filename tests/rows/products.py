"""Checks that lazy or factored rows stand for dense ones, in each of their leaves."""

import jax
import numpy as np

import optax_surgery as surgery
from tests.helpers import as_arrays, assert_close, random_tree, weighted_sum

# A softmax ignores the bias of attention's keys, so that gradient is only rounding.
# Its terms are as large as those of the queries' bias.
QUERY_OF_KEY = {
    "['key']['bias']": "['query']['bias']",
    "['blocks']['Dense_1']['bias']": "['blocks']['Dense_0']['bias']",
}


def sizes_of(tree):
    """What each leaf's errors are measured against: as a rule, its largest entry."""
    sizes = {
        jax.tree_util.keystr(path): np.abs(x).max(initial=0)
        for path, x in jax.tree.leaves_with_path(tree)
    }
    for key, query in QUERY_OF_KEY.items():
        sizes = {name: sizes[name.replace(key, query)] for name in sizes}
    return list(sizes.values())


class Products:
    """What the library's readers must make of any rows that stand for `dense`."""

    def __init__(self, dense):
        self.dense = jax.device_get(dense)
        leaves, self._structure = jax.tree.flatten(self.dense)
        self._matrices = [x.reshape(len(x), -1).astype(complex) for x in leaves]
        self.weights = random_tree(0, (len(leaves[0]),))
        sizes = sizes_of(self.dense)

        # Each leaf has about an equal share in the inner products with this vector.
        def direction(x, size):
            draws = np.random.default_rng(0).normal(size=(2, *x.shape[1:]))
            draw = draws[0] + 1j * draws[1] if np.iscomplexobj(x) else draws[0]
            return (draw / (size or 1) / draw.size**0.5).astype(x.dtype)

        self._vector = list(map(direction, leaves, sizes))

        # Leaves that the largest would drown get a Gram matrix of their own, in turn.
        norms = list(map(np.linalg.norm, self._matrices))
        left = [i for i, x in enumerate(leaves) if 0 < np.abs(x).max() == sizes[i]]
        self._small = []
        while left := [i for i in left if norms[i] < max(norms[j] for j in left) / 10]:
            self._small.append(left)

    def read(self, grads, gram=surgery.gram, combine=surgery.combine):
        leaves = self._structure.flatten_up_to(grads)
        return {
            "gram": gram(grads),
            "small": [surgery.gram([leaves[i] for i in some]) for some in self._small],
            "inner": surgery.inner(grads, self._structure.unflatten(self._vector)),
            "combine": combine(grads, self.weights),
            "to_dense": as_arrays(grads),
        }

    def check(self, found, tol=1e-4):
        for name, expected in [
            ("to_dense", self.dense),
            ("combine", weighted_sum(self.dense, self.weights)),
        ]:
            assert jax.tree.structure(found[name]) == self._structure
            assert_close(found[name], expected, tol, sizes=sizes_of(expected))
        grams = [(x @ x.conj().T).real for x in self._matrices]
        assert_close(found["gram"], sum(grams), tol)
        small = [sum(grams[i] for i in some) for some in self._small]
        assert_close(found["small"], small, tol)
        inner = sum(x @ v.ravel().conj() for x, v in zip(self._matrices, self._vector))
        assert_close(found["inner"], inner.real, tol)
