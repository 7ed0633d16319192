"""Only receives and parses the state, as any autoscaler must. Prints the CPU time of one read."""

import sys
import time

import grpc

from heliostat.api.ray.v1 import autoscaler_pb2, autoscaler_service_pb2_grpc

READS = 30

if __name__ == "__main__":
    channel = grpc.insecure_channel(sys.argv[1], [("grpc.max_receive_message_length", -1)])
    read = autoscaler_service_pb2_grpc.AutoscalerStateServiceStub(channel).GetClusterStatus
    read(autoscaler_pb2.GetClusterStatusRequest())
    began_s = time.process_time()
    for _ in range(READS):
        read(autoscaler_pb2.GetClusterStatusRequest())
        time.sleep(0.1)
    print((time.process_time() - began_s) / READS)
