"""Takes out of a report whatever would name its user or machine, or let anyone in."""

from __future__ import annotations

import os
import re
import socket
import sys
import tempfile
from typing import Any

from tools.first_run.parts import ROOT

# The fields whose text comes from errors and logs. The others are our own words and numbers.
_FREE_TEXT = ("reason", "output", "message", "details")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE|PROXY", re.IGNORECASE)
_PATTERNS = {
    r"(?<=://)[^/\s]+(?=@)": "<login>",
    r"/(?:home|Users)/[^/\s]+": "<home>",
    r"(?<![\w.])(?!127\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)": "<address>",
}


def scrubbed(value: Any, field: str = "") -> Any:
    """A copy of JSON data that is fit to send."""
    if isinstance(value, dict):
        return {key: scrubbed(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [scrubbed(item, field) for item in value]
    return _scrubbed_text(value) if isinstance(value, str) and field in _FREE_TEXT else value


def _scrubbed_text(text: str) -> str:
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= 6:
            text = text.replace(secret, "<secret>")
    folders = {
        os.path.expanduser("~"): "<home>",
        tempfile.gettempdir(): "<temporary>",
        sys.base_prefix: "<python>",
        sys.prefix: "<environment>",
        str(ROOT): "<checkout>",
    }
    words = folders | {os.path.realpath(folder): mark for folder, mark in folders.items()}
    host = socket.gethostname()
    words |= dict.fromkeys([host, host.partition(".")[0]], "<host>")
    words |= {os.environ.get(name, ""): "<user>" for name in ("USER", "LOGNAME")}
    for word in sorted((word for word in words if len(word) > 1), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", words[word], text)
    for pattern, mark in _PATTERNS.items():
        text = re.sub(pattern, mark, text)
    return text
