"""Service account tokens in Kubernetes' form, and a stand-in for the API server's reviews."""

import asyncio
import base64
import json
import secrets
import time

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

from heliostat.errors import UnauthenticatedError, UnavailableError
from heliostat_telemetry.hub.grant import Grant

REVIEW_S = 0.01
_HASHES = {256: hashes.SHA256(), 384: hashes.SHA384(), 521: hashes.SHA512()}


def encoded(raw):
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


def _number(value, bits=0):
    return encoded(value.to_bytes(((bits or value.bit_length()) + 7) // 8))


class Issuer:
    """It does what `TokenReviewer` does, and vouches for the tokens that it made."""

    def __init__(self, key=None, key_id="key-1"):
        self.key, self.key_id = key or ec.generate_private_key(ec.SECP256R1()), key_id
        self.valid, self.reviewed, self.key_fetches = {}, [], 0
        self.is_down, self.publishes_keys, self.review_s = False, True, REVIEW_S

    def token(self, namespace, **claims):
        user = f"system:serviceaccount:{namespace}:ray"
        usual = {"sub": user, "aud": ["heliostat-hub"], "exp": int(time.time()) + 3600}
        parts = (
            {"alg": self._algorithm(), "kid": self.key_id},
            {**usual, "jti": secrets.token_hex(8), **claims},
        )
        signed = ".".join(encoded(json.dumps(each).encode()) for each in parts)
        token = f"{signed}.{encoded(self._sign(signed.encode()))}"
        self.valid[token] = Grant(user, writes=frozenset([namespace]))
        return token

    async def review(self, token):
        self.reviewed.append(token)
        await asyncio.sleep(self.review_s)
        if self.is_down:
            raise UnavailableError("the Kubernetes API is down")
        if token not in self.valid:
            raise UnauthenticatedError("Kubernetes refuses this service account token")
        return self.valid[token]

    async def signing_keys(self):
        self.key_fetches += 1
        await asyncio.sleep(self.review_s)
        if self.is_down or not self.publishes_keys:
            raise UnavailableError("no keys")
        public = self.key.public_key().public_numbers()
        if isinstance(self.key, rsa.RSAPrivateKey):
            key = {"kty": "RSA", "n": _number(public.n), "e": _number(public.e)}
        else:
            bits = self.key.key_size
            point = {"x": _number(public.x, bits), "y": _number(public.y, bits)}
            key = {"kty": "EC", "crv": f"P-{bits}", **point}
        return json.dumps({"keys": [{"kid": self.key_id, **key}]}).encode()

    async def close(self):
        pass

    def _algorithm(self):
        if isinstance(self.key, rsa.RSAPrivateKey):
            return "RS256"
        return f"ES{_HASHES[self.key.key_size].digest_size * 8}"

    def _sign(self, signed):
        if isinstance(self.key, rsa.RSAPrivateKey):
            return self.key.sign(signed, padding.PKCS1v15(), hashes.SHA256())
        der = self.key.sign(signed, ec.ECDSA(_HASHES[self.key.key_size]))
        size = (self.key.key_size + 7) // 8
        return b"".join(each.to_bytes(size) for each in utils.decode_dss_signature(der))
