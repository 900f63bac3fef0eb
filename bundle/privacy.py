"""Takes out of a result what names a person or a machine, since results are shared."""

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|KEY|APIKEY|AUTH|PROXY)(_|$)", re.IGNORECASE
)
SECRET_LENGTH_MIN = 6
PATTERNS = [
    (r"/(home|Users|users)/[^/\s]+", "<home>"),
    (r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]+)+", "<gpu>"),
    (r"(?<![\w.])(?!127\.)\d{1,3}(\.\d{1,3}){3}(?![\w]|\.\d)", "<address>"),
    (r"(?<![\w:])([0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}(?![\w:])", "<address>"),
]
# These hold only words of ours, which programs read. A host may be called `cuda`.
OUR_WORDS = {"status", "verdict", "backend", "work", "peer"}


def is_secret(variable: str) -> bool:
    return SECRET_NAME.search(variable) is not None


class Scrubber:
    def __init__(self, bundle: Path) -> None:
        texts = {value: "<secret>" for name, value in os.environ.items() if is_secret(name)}
        texts = {text: mark for text, mark in texts.items() if len(text) >= SECRET_LENGTH_MIN}
        folders = {
            os.path.expanduser("~"): "<home>",
            os.getcwd(): "<folder>",
            tempfile.gettempdir(): "<tmp>",
            sys.base_prefix: "<python>",
            sys.prefix: "<python>",
            str(bundle): "<bundle>",
        }
        texts |= {folder: mark for folder, mark in folders.items() if folder != "/"}
        host = socket.gethostname()
        names = {host: "<host>", host.partition(".")[0]: "<host>"}
        with suppress(KeyError, OSError):
            names[getpass.getuser()] = "<user>"

        # Longer ones go first, since one may contain another.
        rules = [(re.escape(text), texts[text]) for text in sorted(texts, key=len, reverse=True)]
        rules += PATTERNS
        for name in sorted(filter(None, names), key=len, reverse=True):
            rules.append((rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9])", names[name]))
        self.rules = [(re.compile(pattern), mark) for pattern, mark in rules]

    def scrub(self, value: Any) -> Any:
        """A copy of any JSON value."""
        if isinstance(value, dict):
            return {k: v if k in OUR_WORDS else self.scrub(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self.scrub(item) for item in value]
        if isinstance(value, str):
            for pattern, mark in self.rules:
                value = pattern.sub(mark, value)
        return value
