"""`python -m hyperprune` is the `hyperprune` command."""

import sys

from hyperprune.cli import main

sys.exit(main())
