"""The message classes of env.proto.

They come from its compiled descriptor (`make proto`). Generated Python would tie the package to
one major version of protobuf, and Ray and others have their own opinion on that.
"""

from __future__ import annotations

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "envpool_mgr.v1.Env"
DEFAULT_MAX_MESSAGE_BYTES = 64 * 2**20

_pool = descriptor_pool.DescriptorPool()
_compiled = resources.files("envpool_mgr").joinpath("_rpc/env.desc").read_bytes()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0])


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"envpool_mgr.v1.{name}"))


DescribeRequest = _message("DescribeRequest")
Description = _message("Description")
Request = _message("Request")
Reply = _message("Reply")
Space = _message("Space")
Value = _message("Value")
Entries = _message("Entries")
Step = _message("Request.Step")
Tensor = _message("Tensor")
