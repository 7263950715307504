"""What the fork server does before its first fork."""

import gc

from gpuplan.launcher.worker.main import _import_ahead

gc.disable()
_import_ahead()
