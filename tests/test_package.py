import subprocess
import sys

import pytest


@pytest.mark.costly
def test_importing_gives_every_name_and_loads_nothing_heavy():
    script = (
        "import sys, metagrad\n"
        "assert all(hasattr(metagrad, name) for name in metagrad.__all__)\n"
        "heavy = 'flax orbax matplotlib equinox pooch torch transformers pyarrow'.split()\n"
        "print(*sorted(set(heavy) & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr
