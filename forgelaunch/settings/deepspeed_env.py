"""DeepSpeed's `.deepspeed_env`: a variable on each line."""

import os
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*([^\0]*)")


@dataclass(frozen=True)
class Contents:
    variables: dict[str, str]
    bad_lines: tuple[int, ...]


def paths(environ: Mapping[str, str], *, with_home: bool) -> list[Path]:
    """Where DeepSpeed looks. The last one wins."""
    name = environ.get("DS_ENV_FILE") or ".deepspeed_env"
    folders = [os.path.expanduser("~"), "."] if with_home else ["."]
    return list(dict.fromkeys(Path(folder, name).absolute() for folder in folders))


def parse(text: str, environ: Mapping[str, str]) -> Contents:
    """DeepSpeed gives each line to a shell, so people write quotes and `$NAME` there."""
    variables: dict[str, str] = {}
    bad_lines = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := _LINE.fullmatch(line):
            variables[found[1]] = _value(found[2], {**environ, **variables})
        elif line and not line.startswith("#"):
            bad_lines.append(number)
    return Contents(variables, tuple(bad_lines))


def _value(text: str, known: Mapping[str, str]) -> str:
    text = text if text.endswith(("'", '"')) else re.sub(r"\s+#.*", "", text)
    quote = text[0] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else ""
    text = text[1:-1] if quote else text
    return text if quote == "'" else string.Template(text.replace("$$", "$$$$")).safe_substitute(known)
