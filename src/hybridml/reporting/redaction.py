"""Removes local directory names from a job's record, since its report goes to third parties."""

import re
import shlex
from typing import Any

PATH_KEY = re.compile(r"(^out|path|dir)$")
# An absolute directory at the start of a value, or of an item of a list that is written as text.
DIRECTORY = re.compile(r"""(^|[\[,'"]\s*)(?:[A-Za-z]:)?[\\/](?:(?:[^,]|,(?![\s'"]*/))*[\\/])?""")


def remove_directories(record: dict[str, Any]) -> dict[str, Any]:
    """The record, with each absolute path in its command and settings cut to its last name."""
    words = []
    for word in shlex.split(record["command"]):
        key, equals, value = word.partition("=")
        words.append(
            key + equals + _redact_paths(value, key) if equals else _redact_paths(word, "path")
        )
    return record | {
        "command": shlex.join(words),
        "settings": _redact_paths(record["settings"], ""),
    }


def _redact_paths(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _redact_paths(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_redact_paths(item, key) for item in value]
    if isinstance(value, str) and PATH_KEY.search(key):
        return DIRECTORY.sub(r"\1", value)
    return value
