"""Keeping secrets that a function prints or raises out of its run's files."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_|API)KEY($|_)", re.IGNORECASE)
# A shorter value is a setting, as in TOKENIZERS_PARALLELISM=false, and would match ordinary text.
_SHORTEST_SECRET = 6
_NOT_THE_SECRET_ITSELF = ("_PATH", "_FILE", "_DIR")


class Redactor:
    """Replaces the values of variables whose names say that they are secret."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        secrets = {
            line
            for name, value in variables.items()
            if _SECRET_NAME.search(name) and not name.upper().endswith(_NOT_THE_SECRET_ITSELF)
            for line in value.splitlines()
            if len(line) >= _SHORTEST_SECRET
        }
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def in_pickle(self, data: bytes) -> bytes:
        """A pickle stays whole as long as each string keeps its length."""
        for secret in (secret.encode(errors="replace") for secret in self._secrets):
            data = data.replace(secret, b"*" * len(secret))
        return data
