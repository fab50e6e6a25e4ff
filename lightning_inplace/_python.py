"""What Python 3.10 lacks."""

import sys
from enum import Enum

if sys.version_info >= (3, 11):
    from enum import StrEnum
else:

    class StrEnum(str, Enum):
        """An enum whose members are their values, in print too."""

        __str__ = str.__str__


__all__ = ["StrEnum"]
