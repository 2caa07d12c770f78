"""Run the command as `python -m common.cli`."""

import sys

from common.cli import main

sys.exit(main())
