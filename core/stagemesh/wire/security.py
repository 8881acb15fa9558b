"""Who may call a process, and how it proves itself to others."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import ssl
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import grpc

from stagemesh.wire.channels import CHANNEL_OPTIONS, split_address
from stagemesh.wire.loop_channel import LoopChannel

TOKEN_VARIABLE = "STAGEMESH_TOKEN"
MESH_TOKEN_VARIABLE = "STAGEMESH_MESH_TOKEN"
NO_TOKEN = "the bearer token is missing or wrong"

Metadata = tuple[tuple[str, str], ...]


class SecurityError(ValueError):
    """The settings would leave a process open, or cannot be used."""


@dataclass(frozen=True)
class Security:
    # What clients present, and what mesh processes present to workers.
    token: str = field(default="", repr=False)
    mesh_token: str = field(default="", repr=False)
    # PEM files. With `tls_ca`, mesh processes verify each other.
    tls_cert: str = ""
    tls_key: str = ""
    tls_ca: str = ""
    insecure: bool = False

    def __post_init__(self) -> None:
        if self.token and self.token == self.mesh_token:
            raise SecurityError("the mesh token must differ from the clients' token")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_ca and not self.tls_cert):
            raise SecurityError("--tls-cert and --tls-key go together, and --tls-ca needs both")
        try:
            self.http_context()
            for path in filter(None, (self.tls_cert, self.tls_key, self.tls_ca)):
                _pem(path)
            if self.tls_ca:
                _peer_context(self.tls_ca, self.tls_cert, self.tls_key)
        except OSError as error:
            files = ", ".join(filter(None, (self.tls_cert, self.tls_key, self.tls_ca)))
            raise SecurityError(f"cannot use the TLS files {files}: {error}") from None

    def check_coordinator(self, *addresses: str | None) -> None:
        if not (self.token or self.tls_cert):
            self._require_loopback(addresses, f"a token ({TOKEN_VARIABLE} or --token-file), TLS")

    def check_worker(self, *addresses: str | None) -> None:
        if self.tls_cert and not self.tls_ca:
            raise SecurityError("a worker's TLS is mutual, so it needs --tls-ca too")
        if not (self.mesh_token or self.tls_ca):
            needs = f"a mesh token ({MESH_TOKEN_VARIABLE} or --mesh-token-file), mutual TLS"
            self._require_loopback(addresses, needs)

    def _require_loopback(self, addresses: Iterable[str | None], needs: str) -> None:
        for address in addresses:
            if address and not is_loopback(address) and not self.insecure:
                raise SecurityError(
                    f"other machines can reach {address}, so it needs {needs} or --insecure"
                )

    def client_tokens(self) -> tuple[str, ...]:
        """The tokens that a coordinator accepts. None at all means that it asks for none."""
        return (self.token,) if self.token else ()

    def peer_tokens(self) -> tuple[str, ...]:
        """Those that a worker accepts for a link."""
        if self.mesh_token:
            return (self.mesh_token,)
        if self.tls_ca or self.insecure:
            return ()
        try:
            return (_user_token(),)
        except (OSError, RuntimeError) as error:
            raise SecurityError(
                f"set {MESH_TOKEN_VARIABLE}: no default is at hand ({error})"
            ) from None

    def caller_tokens(self, *addresses: str | None) -> tuple[str, ...]:
        """Those that a worker accepts for everything else."""
        if self.token or not all(is_loopback(address) for address in addresses if address):
            return (*self.client_tokens(), *self.peer_tokens())
        return ()

    def peer_metadata(self, address: str) -> Metadata:
        token = self.mesh_token
        if not token and not self.tls_ca and is_loopback(address):
            with contextlib.suppress(OSError, RuntimeError, SecurityError):
                token = _user_token()
        return bearer(token)

    def peer_channel(self, address: str, server_name: str) -> grpc.aio.Channel:
        """`server_name` is the host that the pipeline names, of which `address` is one replica."""
        if not self.tls_ca:
            return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        files = map(_pem, (self.tls_ca, self.tls_key, self.tls_cert))
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", server_name)]
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*files), options)

    def loop_channel(self, address: str, server_name: str) -> LoopChannel:
        """The same, for a coordinator."""
        tls = _peer_context(self.tls_ca, self.tls_cert, self.tls_key) if self.tls_ca else None
        return LoopChannel(address, server_name, tls)

    def server_credentials(self, mutual: bool) -> grpc.ServerCredentials | None:
        if not self.tls_cert:
            return None
        pair = (_pem(self.tls_key), _pem(self.tls_cert))
        authority = _pem(self.tls_ca) if mutual else None
        return grpc.ssl_server_credentials([pair], authority, require_client_auth=mutual)

    def http_context(self) -> ssl.SSLContext | None:
        if not self.tls_cert:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        return context


@cache
def _pem(path: str) -> bytes:
    """Read once, at start-up: a file that is being replaced must not break a later dial."""
    return Path(path).read_bytes()


@cache
def _peer_context(authority: str, certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(authority)
    context.load_cert_chain(certificate, key, password="")
    context.set_alpn_protocols(["h2"])
    return context


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_token(path: str | None, variable: str) -> str:
    """From the file if one is named, else from the environment."""
    if path is None:
        return checked_token(os.environ.get(variable, ""), variable)
    try:
        token = checked_token(Path(path).read_text("utf-8-sig", errors="replace"), path)
    except OSError as error:
        raise SecurityError(f"cannot read the token in {path}: {error.strerror}") from None
    if not token:
        raise SecurityError(f"the token file {path} is empty")
    return token


def checked_token(token: str, origin: str) -> str:
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise SecurityError(f"{origin} must hold one line of printable ASCII")
    return token


def bearer(token: str) -> Metadata:
    return (("authorization", f"Bearer {token}"),) if token else ()


def is_authorized(header: str, tokens: tuple[str, ...]) -> bool:
    scheme, _, given = header.partition(" ")
    presented = given.encode(errors="replace") if scheme.lower() == "bearer" else b""
    return not tokens or any(secrets.compare_digest(presented, each.encode()) for each in tokens)


def _user_token() -> str:
    """The mesh token of one user's processes on one machine, when they are given none."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    path = Path(state, "stagemesh", "mesh-token")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
            file.write(secrets.token_urlsafe(32))
            file.flush()
            # A link appears whole or not at all, so processes that start together agree.
            with contextlib.suppress(FileExistsError):
                os.link(file.name, path)
    return read_token(str(path), MESH_TOKEN_VARIABLE)
