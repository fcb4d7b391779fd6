"""`python -m kerasdebug`."""

import sys

from kerasdebug.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
