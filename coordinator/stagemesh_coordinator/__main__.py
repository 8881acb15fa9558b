"""`python -m stagemesh_coordinator` is the `stagemesh` command."""

import sys

from stagemesh_coordinator.cli import main

sys.exit(main())
