"""A pickled state names its classes' modules, as they were in its release."""

import subprocess
import sys

from tests.helpers import DATA

# Lines of "module class", from pickles of every state of each release.
SCRIPT = """
import pickle, sys
for line in sys.stdin:
    module, name = line.split()
    print(pickle.loads(f"c{module}\\n{name}\\n.".encode()).__name__)
"""


def test_each_released_class_unpickles_before_the_package_is_imported():
    lines = (DATA / "pickled_classes.txt").read_text().splitlines()[::-1]
    found = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], input="\n".join(lines), text=True
    )
    assert found.split() == [line.split()[1] for line in lines]
