"""``raydecode index`` as a script for ``ray job submit``. It takes the same arguments."""

import runpy
import sys

sys.argv.insert(1, "index")
runpy.run_module("raydecode")
