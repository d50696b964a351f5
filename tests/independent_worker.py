"""A worker written from docs/protocol.md alone, for the linear family.

It speaks `average` and `one-bit` and, with one row, a fleet's `surrogate` and `waves`.

It uses gRPC as a pipe for bytes, and nothing of fedshot, numpy or protobuf.
Usage: python independent_worker.py HOST:PORT ID ROWS_AS_JSON
"""

import hashlib
import itertools
import json
import math
import random
import sys
import time
import zlib

import grpc

WORD = 2**64
GOLDEN = 0x9E3779B97F4A7C15


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def key(worker):
    value = 0xCBF29CE484222325
    for byte in worker.encode():
        value = (value ^ byte) * 0x100000001B3 % WORD
    return value


def state(plan, worker):
    return mix(key(worker) ^ mix(plan["study"].get("seed", 0)))


def word(state, i):
    return mix((state + (i + 1) * GOLDEN) % WORD)


def dither(state, j):
    return ((word(state, j // 4) >> 16 * (j % 4)) % 65536 + 0.5) / 65536


def stream(state, k):
    return (state + (k + 1) * 2**32 * GOLDEN) % WORD


def uniform(state, i):
    return (word(state, i) >> 11) / 2**53


def turn(state):
    return uniform(stream(state, 2**30 + 1), 0)


def dot(a, b):
    return sum(u * v for u, v in zip(a, b, strict=True))


def solve(matrix, vector):
    rows = [[*row, value] for row, value in zip(matrix, vector, strict=True)]
    for i in range(len(rows)):
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[-1] for row in rows]


def factor(row, spec):
    value = row[spec["column"]]
    if "level" in spec:
        return float(value == spec["level"])
    return {"identity": float, "log": math.log}[spec.get("transform", "identity")](value)


def minimiser(plan, rows):
    terms, unit, origin = plan["model"]["terms"], plan["unit"], plan["origin"]
    columns, d = list(zip(*plan["basis"], strict=True)), len(terms)
    curvature, pull = [[1e-4 * (a == b) for b in range(d)] for a in range(d)], [0.0] * d

    def add(x, y, weight):
        z, target = [dot(x, column) / unit for column in columns], (y - dot(x, origin)) / unit
        for a in range(d):
            pull[a] += weight * z[a] * target
            for b in range(d):
                curvature[a][b] += weight * z[a] * z[b]

    for row in rows:
        x = [math.prod(factor(row, spec) for spec in term["factors"]) for term in terms]
        add(x, factor(row, plan["model"]["response"]), 1 / len(rows))
    for j, term in enumerate(terms):
        if term["factors"]:
            add([float(j == k) for k in range(d)], 0.0, plan["study"].get("ridge", 0))
    return [min(1, max(-1, value)) for value in solve(curvature, pull)]


def quantise(channel, values, state):
    """Each field, as its code and its number of codes."""
    reaches, exponents = channel["reaches"], len(channel["reaches"]) + (not channel.get("bounded", False))
    relative = [value / scale for value, scale in zip(values, channel["scales"], strict=True)]
    size = max(map(abs, relative))
    exponent = min(sum(reach < size for reach in reaches), exponents - 1)
    reach = max(reaches[min(exponent, len(reaches) - 1)], size)
    fields = [(exponent, exponents)]
    for j, (value, width) in enumerate(zip(relative, channel["widths"], strict=True)):
        top = 2**width - 1
        fields.append((min(math.floor((value / reach + 1) * top / 2 + dither(state, j)), top), top + 1))
    return fields


def sample(channel, values, state):
    reaches, chances, levels = channel["reaches"], channel["chances"], channel["levels"]
    relative = [value / reach for value, reach in zip(values, reaches, strict=True)]
    relative.append(1 if max(map(abs, relative)) > 1 + 1e-9 else -1)
    fields = []
    for pick in range(channel["picks"]):
        draw = uniform(stream(state, 0), pick)
        value = relative[sum(total <= draw for total in itertools.accumulate(chances[:-1]))]
        fields.append(
            (math.floor((min(1, max(-1, value)) + 1) * (levels - 1) / 2 + dither(state, pick)), levels)
        )
    return fields


def one_row_fields(plan, row, state):
    settings, unit, model = plan["settings"], plan["unit"], plan["model"]
    x = [math.prod(factor(row, spec) for spec in term["factors"]) for term in model["terms"]]
    z = [dot(x, column) / unit for column in zip(*plan["basis"], strict=True)]
    residual = (factor(row, model["response"]) - dot(x, plan["origin"])) / unit
    if settings["form"] == "exact":
        values = [*(a / b for a, b in zip(z, settings["spreads"], strict=True)), residual]
        return quantise(settings["quantiser"], values, stream(state, 11))
    slope = dot(z, settings["centre"]) - residual
    if settings["form"] == "fleet":
        v = [dot(z, column) for column in zip(*settings["whitening"], strict=True)]
        gradient = quantise(settings["gradient"], [slope * a / settings["spread"] for a in v], state)
        return gradient + quantise(settings["factor"], v, stream(state, 11))
    u = [a / b for a, b in zip(z, settings["spreads"], strict=True)]
    weight = min(1, settings["full_weight"] ** 2 / max(a * a for a in u))
    gradient = [weight * slope * a / settings["gradient_reach"] for a in u]
    others = [
        weight * a * b / settings["curvature_reach"] for a, b in itertools.combinations_with_replacement(u, 2)
    ]
    others.append((math.log2(dot(gradient, gradient) / len(u) + 1e-30) / 2 + 3.5) / 4)
    return sample(settings["sampler"], gradient + [min(1, max(-1, a)) for a in others], state)


def plain_fields(plan, rows, state):
    if "form" in plan["settings"]:
        return one_row_fields(plan, *rows, state)
    channel = plan["settings"]["channel"]
    return {"quantiser": quantise, "sampler": sample}[channel["type"]](channel, minimiser(plan, rows), state)


def randomise(fields, epsilon):
    entropy, share = random.SystemRandom(), epsilon / sum(size > 1 for _, size in fields)
    return [
        (entropy.randrange(k) if entropy.random() < (1 + 1e-9) * k / (math.expm1(share) + k) else code, k)
        for code, k in fields
    ]


def pack(fields):
    number = bits = 0
    for code, size in fields:
        width = (size - 1).bit_length()
        number, bits = number << width | code, bits + width
    return (number << -bits % 8).to_bytes((bits + 7) // 8, "big"), bits


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def text_field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def packed_payload(plan_bytes, worker, rows):
    plan = json.loads(plan_bytes)
    fields, epsilon = plain_fields(plan, rows, state(plan, worker)), plan["study"].get("epsilon")
    return pack(randomise(fields, epsilon) if epsilon else fields)


def submit_request(plan_bytes, worker, rows):
    payload, bits = packed_payload(plan_bytes, worker, rows)
    fingerprint = hashlib.sha256(plan_bytes).digest()[:8]
    message = b"\x09" + fingerprint[::-1] + text_field(2, worker.encode()) + text_field(3, payload)
    return message + b"\x20" + varint(bits)


def signal_file(plan_bytes, worker, rows):
    request = submit_request(plan_bytes, worker, rows)
    return b"\x2d" + zlib.crc32(request).to_bytes(4, "little") + request


def crc16(data):
    """Bit by bit, as firmware would."""
    crc = 0xFFFF
    for byte in data:
        crc ^= byte << 8
        for _ in range(8):
            crc = (crc << 1 ^ (0x1021 if crc & 0x8000 else 0)) & 0xFFFF
    return crc


def frame(plan_bytes, worker, rows):
    payload, _ = packed_payload(plan_bytes, worker, rows)
    fingerprint = hashlib.sha256(plan_bytes).digest()[:8]
    return payload + crc16(fingerprint + worker.encode() + payload).to_bytes(2, "big")


def main(address, worker, rows):
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def call(name, request):
        return channel.unary_unary(f"/fedshot.v1.Aggregator/{name}")(request, timeout=30)

    while (answer := call("GetPlan", text_field(1, worker.encode())))[0] != 0x0A:
        time.sleep(1)
    length, place = 0, 1
    while answer[place] >= 128:
        length, place = length + (answer[place] - 128 << 7 * (place - 1)), place + 1
    length += answer[place] << 7 * (place - 1)
    plan_bytes = answer[place + 1 : place + 1 + length]
    print("outcome", call("Submit", submit_request(plan_bytes, worker, json.loads(rows)))[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
