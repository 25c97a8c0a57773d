"""`python -m metagrad`."""

import sys

from metagrad._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
