"""The results list only variables that affect speed, but a log or a failure may quote any."""

import os
import re
from typing import Any

_NAME_OF_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|JWT", re.IGNORECASE)
#: Shorter values are switches, as in TOKENIZERS_PARALLELISM=false, and occur in any text.
_SHORTEST_SECRET = 6
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")


def without_secrets(value: Any) -> Any:
    """A copy of this JSON value, in whose texts the environment's secrets are replaced."""
    names_by_secret = {
        line: name
        for name, secret in os.environ.items()
        if _NAME_OF_A_SECRET.search(name)
        # Logs are stored line by line.
        for line in secret.splitlines()
        if len(line) >= _SHORTEST_SECRET
    }
    # One secret may contain another.
    longest_first = sorted(names_by_secret, key=len, reverse=True)

    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: cleaned(member) for key, member in item.items()}
        if isinstance(item, list):
            return [cleaned(member) for member in item]
        if not isinstance(item, str):
            return item
        for secret in longest_first:
            item = item.replace(secret, f"${names_by_secret[secret]}")
        return _LOGIN_IN_URL.sub("...", item)

    return cleaned(value)
