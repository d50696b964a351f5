"""The yardstick for a call: a gRPC handler that does nothing, with the aggregator's options."""

import sys

import grpc
import uvloop

from fedshot.v1 import fedshot_pb2 as pb
from fedshot.v1 import fedshot_pb2_grpc as stubs
from fedshot_server.aggregator import SERVER_OPTIONS


async def serve_no_op():
    class NoOp(stubs.AggregatorServicer):
        async def Submit(self, request, context):
            return pb.SubmitResponse(outcome=pb.COUNTED)

    no_op = grpc.aio.server(options=list(SERVER_OPTIONS.items()))
    stubs.add_AggregatorServicer_to_server(NoOp(), no_op)
    port = no_op.add_insecure_port("127.0.0.1:0")
    await no_op.start()
    print(f"address=127.0.0.1:{port}", file=sys.stderr)
    await no_op.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve_no_op())
