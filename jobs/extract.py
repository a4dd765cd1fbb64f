"""``raydecode extract`` as a script for ``ray job submit``. It takes the same arguments."""

import runpy
import sys

sys.argv.insert(1, "extract")
runpy.run_module("raydecode")
