"""`forgelaunch explain`: finding and decoding the logs, and showing the verdict."""

import codecs
import contextlib
import gzip
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from forgelaunch.cli import drawing, streams
from forgelaunch.diagnosis import explanation
from forgelaunch.diagnosis.torchrun_log import TorchrunLog
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.runs.secrets import Secrets
from forgelaunch.text import listed, masked_output

_BLOCK_BYTES, _OPENING = 1 << 18, 1000
_SAME_JOB_S = 600
_EMPTY = "the log is empty. torchrun writes its errors to standard error, so keep that too."
_NO_FAILURE = "the log shows no failure of a job. For one that hangs without a word, use `forgelaunch run`."


def explain(names: list[str], *, as_json: bool) -> None:
    if not names and os.isatty(0):
        raise BadInput("give a log, as in `forgelaunch explain slurm-812.out`, or pipe one in")
    log, openings = TorchrunLog(), {}
    for path in [each for name in names or ["-"] for each in _files(name)]:
        in_log_dir = re.search(r"attempt_\d+/(\d{1,7})/std\w+\.log$", path)
        try:
            with _opened(path) as file:
                openings[path] = (first := next(blocks := _blocks(file)))[:_OPENING]
                log.read(itertools.chain([first], blocks), path, int(in_log_dir[1]) if in_log_dir else None)
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if fault := Secrets(os.environ).masked(explanation.explain(log)):
        texts = ("\n".join(map(masked_output, text.split("\n"))) for text in (fault.summary, fault.detail))
        fault = replace(fault, summary=next(texts), detail=next(texts))
    elif any(openings.values()) and not any(map(_is_text, openings.values())):
        raise BadInput(f"there is no text in {listed(openings)}. A compressed log needs the ending .gz")
    if as_json:
        streams.write(1, report.to_json({"fault": fault}).encode())
    elif fault:
        drawing.show(1, *drawing.fault(fault, "failed: ", "bold red"))
    else:
        drawing.show(1, drawing.line("", "", _NO_FAILURE if any(openings.values()) else _EMPTY))


def _is_text(opening: str) -> bool:
    return opening.count("\ufffd") + opening.count("\0") < len(opening) / 4


def _files(name: str) -> list[str]:
    """A --log-dir has a folder for each launch on each node. Only the last job's are read."""
    if name == "-" or not os.path.isdir(name):
        return [name]
    logs = sorted(path for path in Path(name).absolute().glob("**/std*.log") if path.parts[-3].startswith("attempt_"))
    if logs:
        newest = max(logs, key=lambda path: path.stat().st_mtime)
        written = {
            path.parents[2]: path.stat().st_mtime for path in sorted(logs, key=lambda path: path.stat().st_mtime)
        }
        job, since = newest.parents[2].name.rpartition("_")[0], newest.stat().st_mtime - _SAME_JOB_S
        logs = [path for path in logs if path.parents[2].name.startswith(job) and written[path.parents[2]] > since]
    if not (found := logs or sorted(path for path in Path(name).iterdir() if path.is_file())):
        raise BadInput(f"there are no logs in {name}")
    return list(map(str, found))


@contextlib.contextmanager
def _opened(path: str) -> Iterator[BinaryIO | gzip.GzipFile]:
    if path == "-":
        yield sys.stdin.buffer
        return
    with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
        yield file


def _blocks(file: BinaryIO | gzip.GzipFile) -> Iterator[str]:
    """Whole lines, unless one is longer than a block. PowerShell saves output as UTF-16."""
    data, rest = file.read(_BLOCK_BYTES), ""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data) if data[:1] != b"\0" else "utf-8")("replace")
    while data:
        text = rest + decoder.decode(data)
        end = text.rfind("\n") + 1 or text.rfind("\r") + 1 or len(text)
        yield text[:end]
        data, rest = file.read(_BLOCK_BYTES), text[end:]
    yield rest
