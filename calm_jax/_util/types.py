"""Names for types that every package uses. Importing them costs nothing."""

import os
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Json: TypeAlias = Any  # a value from a parsed file, or for one
JsonObject: TypeAlias = dict[str, Json]
