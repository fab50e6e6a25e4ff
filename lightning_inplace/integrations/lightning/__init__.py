"""InplaceGuard: the only part that imports Lightning."""

import sys
from importlib import import_module

# The guard is a callback of both Lightning packages, and whichever is imported last takes over the logger of their
# messages. So the logger of the one that the user has imported is put back.
_users_logger = getattr(sys.modules.get("lightning_utilities.core.rank_zero"), "log", None)
_has_chosen = "pytorch_lightning" in sys.modules or "lightning.pytorch" in sys.modules
import_module("pytorch_lightning")
import_module("lightning.pytorch")
if _has_chosen:
    vars(sys.modules["lightning_utilities.core.rank_zero"])["log"] = _users_logger
