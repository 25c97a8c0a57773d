"""`python -m metagrad`."""

import sys

from metagrad._cli.main import main
from metagrad._cli.process import set_up

if __name__ == "__main__":
    set_up()
    sys.exit(main())
