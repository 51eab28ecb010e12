import sys

from ddlbench.cli import main

sys.exit(main())
