"""Signing the pickles that cross a network. Whoever can reach a port can write to it, and unpickling runs code."""

import hmac
import logging
import os
import pickle
from typing import Any

from fabricore._utils.env import read_variable
from fabricore.control.key_file import new_secret, read_user_secret

SECRET = "FABRICORE_SECRET"
SIGNATURE_BYTES = 32  # Of HMAC-SHA256.


class Signer:
    """Signs data together with a key that says where it belongs, so that it cannot be moved to another place.

    Args:
        secret: By default that in the environment, or else that in the user's key file. It is never empty.

    Attributes:
        advice: What to tell the user if another process turns out to have another secret.
    """

    def __init__(self, secret: str | None = None) -> None:
        secret, origin = secret or read_variable(SECRET), f"The secret here is that in {SECRET}"
        if secret is None:
            try:
                secret, path = read_user_secret()
                origin = f"The secret here is that in {path}"
            except OSError as error:
                # Raising now would leave the other nodes waiting for this one. With a secret that nobody shares it
                # meets them, and all of them stop with the reason. A world of one has nobody to share it with.
                secret, origin = new_secret(), f"There is no usable key file here: {error}"
        self.secret = secret
        self.advice = (
            f"{origin}. All nodes need the same secret: give them one home folder, or set {SECRET} to one random "
            "value on all of them. If they have the same, somebody else is writing to this job's ports."
        )
        self._has_warned = False

    def signature(self, key: str, *parts: Any) -> bytes:
        """`parts` are bytes or arrays. Their lengths count too, so that no byte can move from one to the next."""
        digest = hmac.new(os.fsencode(self.secret), key.encode() + b"\0", "sha256")
        for part in parts:
            digest.update(b"%d\0" % len(part))
            digest.update(part)
        return digest.digest()

    def dumps(self, key: str, value: object) -> bytes:
        pickled = pickle.dumps(value)
        return self.signature(key, pickled) + pickled

    def is_genuine(self, key: str, data: bytes) -> bool:
        return hmac.compare_digest(data[:SIGNATURE_BYTES], self.signature(key, data[SIGNATURE_BYTES:]))

    def loads(self, key: str, data: bytes) -> Any:
        """The value, or `None` if the signature is wrong. The first wrong one gives a warning."""
        if self.is_genuine(key, data):
            return pickle.loads(data[SIGNATURE_BYTES:])
        self.report_forgery()
        return None

    def report_forgery(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("fabricore").warning("Ignored a control message with a wrong signature. %s", self.advice)
