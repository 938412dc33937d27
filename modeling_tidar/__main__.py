"""`python -m modeling_tidar`, for launchers that take a module."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
