"""A fleet of sensors, each of which sends one 12-byte radio frame to a gateway.

How does battery drain depend on temperature and on the number of messages? The link is one-way, so every
sensor is given the plan in advance. Run with `python examples/sensor_fleet.py`.
"""

import tempfile
from pathlib import Path

import numpy as np

import fedshot
from fedshot.study import Column
from fedshot_server import Aggregator
from fedshot_worker import encode, read_frames, relay

SENSORS, DAYS = 400, 7
FRAME_BYTES, CHECK_BYTES = 12, 2

# No table is needed: the study holds only what the data sheet and a rough guess give.
study = fedshot.Study(
    formula="drain ~ temperature + messages",
    workers=SENSORS,
    mean_rows=DAYS,
    max_rows=DAYS,
    bits=8 * (FRAME_BYTES - CHECK_BYTES),
    downlink=False,
    columns={
        "drain": Column(range=(0, 20), centre=7, spread=1.5),
        "temperature": Column(range=(-40, 60), centre=10, spread=9),
        "messages": Column(range=(0, 140), centre=50, spread=7),
    },
)
plan = fedshot.plan_study(study)


def week_of_readings(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Made-up readings, in which drain = 3 - 0.08·temperature + 0.1·messages + noise."""
    temperature = rng.normal(rng.normal(10, 8), 3, DAYS)
    messages = rng.poisson(50, DAYS)
    drain = 3 - 0.08 * temperature + 0.1 * messages + rng.normal(0, 0.5, DAYS)
    return {"drain": drain, "temperature": temperature, "messages": messages}


with tempfile.TemporaryDirectory() as folder:
    # On each sensor. The radio carries the sensor's id by itself, so a frame is the payload and its check.
    rng = np.random.default_rng(0)
    names = [f"sensor-{number}" for number in range(SENSORS)]
    frames = {name: encode(week_of_readings(rng), name, plan, outbox=folder).frame for name in names}
    print(f"{names[0]} sends {len(frames[names[0]])} bytes: {frames[names[0]].hex()}\n")

    with Aggregator(plan, Path(folder, "study.db"), "127.0.0.1:0") as aggregator:
        # On the gateway, which passes the frames on in batches.
        lines = (f"{name},{frame.hex()}".encode() for name, frame in frames.items())
        relay(read_frames(lines, plan), aggregator.address).raise_if_refused()

        fit = fedshot.Fit(aggregator.result(), plan)

print(fit.summary())
