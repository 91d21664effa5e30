"""Signing what goes into the store. Whoever can reach its port can write to it, and unpickling runs code."""

import hmac
import logging
import os
import pickle
import secrets
from typing import Any

from fabricore._utils.env import read_variable

SECRET = "FABRICORE_SECRET"
SAME_SECRET = f"Set {SECRET} to the same value for all ranks. If it is, something else writes to this job's store."

_SIGNATURE_BYTES = 32  # Of HMAC-SHA256.


def new_secret() -> str:
    return secrets.token_hex(32)


class Signer:
    """Pickles behind a signature. That covers the key too, so a value cannot be moved to another key.

    Args:
        secret: By default that in the environment. Without any, everybody can sign.
    """

    def __init__(self, secret: str | None = None) -> None:
        self.secret = secret or read_variable(SECRET) or ""
        self._has_warned = False

    def dumps(self, key: str, value: object) -> bytes:
        pickled = pickle.dumps(value)
        return self._signature(key, pickled) + pickled

    def is_genuine(self, key: str, data: bytes) -> bool:
        return hmac.compare_digest(data[:_SIGNATURE_BYTES], self._signature(key, data[_SIGNATURE_BYTES:]))

    def loads(self, key: str, data: bytes) -> Any:
        """The value, or `None` if the signature is wrong. The first wrong one gives a warning."""
        if self.is_genuine(key, data):
            return pickle.loads(data[_SIGNATURE_BYTES:])
        self.report_forgery()
        return None

    def report_forgery(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("fabricore").warning("Ignored a control message with a wrong signature. %s", SAME_SECRET)

    def _signature(self, key: str, pickled: bytes) -> bytes:
        return hmac.digest(os.fsencode(self.secret), b"%s\0%s" % (key.encode(), pickled), "sha256")
