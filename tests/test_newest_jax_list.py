"""A test that is renamed must not drop out of the newest JAX's run unnoticed."""

import pytest

from conftest import DEPEND_ON_JAX, GUARD_INTERNALS
from tests.helpers import ROOT


@pytest.mark.parametrize("entry", GUARD_INTERNALS + DEPEND_ON_JAX)
def test_each_entry_names_something(entry):
    path, _, function = entry.split("[")[0].partition("::")
    assert (ROOT / path).exists()
    assert not function or f"def {function}" in (ROOT / path).read_text()
