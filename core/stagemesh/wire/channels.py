"""Addresses, and the gRPC settings that every process uses."""

from __future__ import annotations

from typing import Any

from stagemesh.limits import MAX_MESSAGE_BYTES, MIB

# A peer that is frozen or cut off is given up after this, and one behind a slow link after that.
SILENCE_SECONDS, PATIENCE_SECONDS = 7, 120

# Pings are answered by gRPC's own threads, so these find a frozen or cut-off peer within seven
# seconds and spare one that is only busy.
_KEEPALIVE = {
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.http2.ping_timeout_ms": 5000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.max_ping_strikes": 0,
}

CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    *_KEEPALIVE.items(),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Otherwise a new channel inherits the back-off of an old one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
]

# Windows that grow by themselves are measured with pings in the midst of data. On a slow link those
# wait behind the data, and time out. With fixed ones, a ping is sent only when nothing arrives.
_FIXED_WINDOW = {
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 * MIB,
    "grpc.http2.max_frame_size": 4 * MIB,
}

CLIENT_OPTIONS: list[tuple[str, Any]] = [
    *{
        **dict(CHANNEL_OPTIONS),
        **_FIXED_WINDOW,
        # Nine seconds in all, in which the largest message that we send crosses 1 Mbit/s.
        "grpc.keepalive_time_ms": 4000,
        # This one only sets how long the kernel waits for a link that has no room.
        "grpc.keepalive_timeout_ms": PATIENCE_SECONDS * 1000,
        # Before the server closes it, which would fail a call that is just starting.
        "grpc.client_idle_timeout_ms": 45_000,
    }.items()
]

# For a server that tells a slow peer from a frozen one by itself.
PATIENT_OPTIONS = {
    "grpc.keepalive_timeout_ms": PATIENCE_SECONDS * 1000,
    "grpc.http2.ping_timeout_ms": PATIENCE_SECONDS * 1000,
}

SERVER_OPTIONS: list[tuple[str, Any]] = [
    *_KEEPALIVE.items(),
    *_FIXED_WINDOW.items(),
    # Otherwise two servers share one port without a word.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Admission decides what is too many; gRPC would cancel a burst at random.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"an address is HOST:PORT, such as 127.0.0.1:50051; got '{address}'")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
