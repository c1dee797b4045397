"""The secret of nodes that start themselves: FORGELAUNCH_TOKEN, or else a private file in the user's home folder."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from forgelaunch import files
from forgelaunch.control.tokens import Tokens
from forgelaunch.waiting import call_within

_NAME = "token-1"  # the number is the version of the format
_HOME_S = 10.0
_APART_S = 3.0  # about as long as torch's import, which runs meanwhile
_SHARED_S = 300.0


def tokens(identity: str, environ: Mapping[str, str], join_timeout: float) -> Tokens:
    """`identity` is part of the secret too, so that one user's jobs stay apart."""
    if given := environ.get("FORGELAUNCH_TOKEN"):
        return Tokens(f"{given} {identity}", identity)
    path = files.user_folder("STATE", environ) / _NAME
    try:
        secret, is_shared = call_within(lambda: (_read_or_create(path), bool(files.network_disk(str(path)))), _HOME_S)
    except OSError:
        return Tokens(secrets.token_hex(32), identity, public_after_s=0)
    shared_s = min(_SHARED_S, join_timeout / 2)
    return Tokens(f"{secret} {identity}", identity, shared_s if is_shared else min(_APART_S, shared_s / 2), shared_s)


def _read_or_create(path: Path) -> str:
    """Of nodes that create it at once, one wins: a link is atomic even on NFS, and replaces nothing."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            draft.touch(0o600, exist_ok=False)
            draft.write_text(secrets.token_hex(32))
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    if (about := path.stat()).st_uid != os.getuid() or about.st_mode & 0o077:
        raise PermissionError(f"{path} is not private")
    return path.read_bytes().hex()
