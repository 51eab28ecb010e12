import sys

from ddlbench.app.cli import main

sys.exit(main())
