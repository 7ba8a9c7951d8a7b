"""Import this before transformers, which imports PyPI's `kernels`. With the checkout on the path, it would get ours."""

import contextlib
import importlib
import sys
from pathlib import Path
from unittest import mock

from ..programs import ROOT

elsewhere = [folder for folder in sys.path if Path(folder).resolve() != ROOT.resolve()]
with mock.patch.object(sys, "path", elsewhere), contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("kernels")
