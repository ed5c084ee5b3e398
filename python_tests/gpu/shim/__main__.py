"""`python -m python_tests.gpu.shim MODULE ...` runs a module with backend="cuda" on the shim."""

import runpy
import sys

from python_tests.gpu.shim.plugin import shimmed

del sys.argv[0]
with shimmed():
    runpy.run_module(sys.argv[0], run_name="__main__")
