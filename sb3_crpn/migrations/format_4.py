"""Reading what format 4 stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves


def replay_contents(contents: dict[str, Any], checksum: Callable[..., int]) -> dict[str, Any]:
    """One pickle held all rows. Infos were padded to one width, and an episode's last observation could be infinite."""
    rows = dict(contents["rows"])
    arrays = [each for each in tree_leaves(rows) if each is not None]
    if contents["checksum"] not in (None, checksum(arrays, contents["spaces"] or "")):
        raise ValueError("its checksum does not match")
    for array in tree_leaves(rows["obs"]):
        for row in np.flatnonzero(rows["terminated"]) if array.dtype.kind == "f" else ():
            if not np.isfinite(array[last := row + rows["gaps"][row]]).all():
                array[last] = array[row]
    if rows.get("infos") is not None:
        rows["infos"] = rows["infos"].astype(object)
    return contents | dict(rows=rows)
