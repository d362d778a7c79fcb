"""The manual's pages that import Flax NNX, which the newest JAX may not allow."""

import pytest

from tests import test_docs


@pytest.mark.long
@pytest.mark.parametrize("page", test_docs.NNX_PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    test_docs.run_page(page, tmp_path, monkeypatch)
