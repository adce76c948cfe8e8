"""Serves a workload over dm_env_rpc, with that library's own packing. Usage: dm_server PORT SIZE"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import dm_env_rpc_pb2_grpc, spec_manager, tensor_utils

from benchmarks.workloads import Workload


def specs_of(**boxes):
    return {
        uid: pb.TensorSpec(name=name, shape=shape, dtype=tensor_utils.np_type_to_data_type(dtype))
        for uid, (name, (shape, dtype)) in enumerate(boxes.items(), 1)
    }


def parts_of(value):
    return value if hasattr(value, "items") else {"observation": value}


class Servicer(dm_env_rpc_pb2_grpc.EnvironmentServicer):
    def Process(self, requests, context):
        env = Workload(sys.argv[2])
        parts = {k: (s.shape, s.dtype) for k, s in parts_of(env.observation_space).items()}
        observed = specs_of(**parts, reward=((), np.float64))
        acted = specs_of(action=((2,), np.float32))
        observations, actions = spec_manager.SpecManager(observed), spec_manager.SpecManager(acted)
        specs, is_over = pb.ActionObservationSpecs(observations=observed, actions=acted), True
        for request in requests:
            kind, response = request.WhichOneof("payload"), pb.EnvironmentResponse()
            getattr(response, kind).SetInParent()
            if kind in ("join_world", "reset"):
                getattr(response, kind).specs.CopyFrom(specs)
            elif kind == "step":
                if is_over:
                    observation, reward, is_over = env.reset()[0], 0.0, False
                else:
                    action = actions.unpack(request.step.actions)["action"]
                    observation, reward, _, is_over, _ = env.step(action)
                packed = observations.pack({**parts_of(observation), "reward": reward})
                for uid, tensor in packed.items():
                    response.step.observations[uid].CopyFrom(tensor)
                response.step.state = pb.INTERRUPTED if is_over else pb.RUNNING
            yield response


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(1))
    dm_env_rpc_pb2_grpc.add_EnvironmentServicer_to_server(Servicer(), server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
