"""Opens gRPC channels without the defaults that bite."""

from __future__ import annotations

import grpc

from envpool_mgr._backends.endpoint import Endpoint


def open_channel(endpoint: Endpoint) -> grpc.Channel:
    return grpc.insecure_channel(
        endpoint.address,
        options=[
            # The server has the limit. gRPC's own, 4 MB, is less than one camera frame.
            ("grpc.max_receive_message_length", -1),
            # http_proxy would capture loopback too.
            ("grpc.enable_http_proxy", 0),
            # A new channel would inherit an old one's backoff, and fail on a healthy server.
            ("grpc.use_local_subchannel_pool", 1),
            # A step is never sent twice.
            ("grpc.enable_retries", 0),
        ],
    )
