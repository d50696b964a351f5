"""What a failed call means: whether to repeat it, and what to tell the user."""

import time

import grpc
from grpc import StatusCode

from fedshot.system.address import Address
from fedshot_worker.endpoint import Endpoint

RETRYABLE = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)
# gRPC reports these as UNAVAILABLE too, but no retry can mend them.
UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed", "is not in peer certificate")
NO_TLS = "WRONG_VERSION_NUMBER"
# Time can mend these: a device without a battery has the wrong date until it reaches a time server.
OUT_OF_DATE = ("certificate is not yet valid", "certificate has expired")
HTTP_TOO_LARGE = "status: 413"  # from a proxy; gRPC has no status of its own for it


def is_retryable(error: grpc.RpcError) -> bool:
    if error.code() not in RETRYABLE:
        return False
    details = error.details() or ""
    is_final = any(sign in details for sign in (*UNTRUSTED, NO_TLS))
    return not is_final or any(sign in details for sign in OUT_OF_DATE)


def is_too_large(error: grpc.RpcError) -> bool:
    return error.code() == StatusCode.RESOURCE_EXHAUSTED or HTTP_TOO_LARGE in (error.details() or "")


def explain(error: grpc.RpcError, endpoint: Endpoint, *, timed_out: bool) -> str:
    address, details = endpoint.address, error.details() or ""
    if problem := next((sign for sign in OUT_OF_DATE if sign in details), None):
        now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        return f"cannot trust {address}: its {problem} by this machine's clock, which says {now}"
    if any(sign in details for sign in UNTRUSTED):
        return f"the certificate of {address} is not trusted for that name; give its authority with --ca"
    if NO_TLS in details:
        return f"{address} does not speak TLS; leave out the CA and the token"
    if not is_retryable(error):
        return f"the aggregator at {address} refused the call ({error.code().name}): {details}"
    cause = details.rpartition("last error: ")[2].rpartition(f":{Address.parse(address).port}: ")[2]
    if not endpoint.uses_tls and "last error" in details and "refused" not in cause:
        cause += "; if it uses TLS, give --ca and a token"
    waited = f" after {endpoint.timeout:g} s" if timed_out else ""
    return f"cannot reach the aggregator at {address}{waited}: {cause}"
