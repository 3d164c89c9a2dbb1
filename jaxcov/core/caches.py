"""The cache folders, in which jaxcov keeps files that it can make again."""

import os
import stat
import sys
from pathlib import Path

import platformdirs

from jaxcov.core.errors import InputError


def _is_own_group(group: int) -> bool:
    """Tells whether a group is the user's private one, which many systems make for each account."""
    import grp
    import pwd

    try:
        entry, user = grp.getgrgid(group), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return entry.gr_name == user and set(entry.gr_mem) <= {user}


def _check_private(folder: Path, *, group_may_write: bool) -> None:
    status = folder.stat()
    by_group = status.st_mode & stat.S_IWGRP and not (group_may_write or _is_own_group(status.st_gid))
    if status.st_uid != os.geteuid():
        fault = "belongs to another user"
    elif by_group or status.st_mode & stat.S_IWOTH:
        fault = "can be written by other users"
    else:
        return
    raise InputError(
        f"the cache {folder} {fault}, so it is not used; delete it, or set XDG_CACHE_HOME to another folder"
    )


def make_cache_folder(name: str) -> Path:
    """Returns the named folder of the user's cache, and creates it if it is missing.

    Raises `InputError` if other users could have put files in it, since a compiled kernel is code.
    """
    root = platformdirs.user_cache_path("jaxcov")
    for folder in (root, root / name):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            # A member of the root's group could only replace the inner folder, whose owner would show that.
            _check_private(folder, group_may_write=folder == root)
    return root / name
