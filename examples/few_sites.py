"""Three airports fit one logistic model with categories, and no row leaves an airport.

Which flights arrive more than 15 minutes late? Run with `python examples/few_sites.py`.
"""

import tempfile
from importlib.resources import files
from pathlib import Path

import pandas as pd

import fedshot
from fedshot_server import Aggregator
from fedshot_worker import send

flights = pd.read_csv(str(files("fedshot") / "data" / "flights.csv")).dropna()
flights["late"] = flights.arr_delay > 15
flights["airline"] = flights.carrier.where(flights.carrier.isin(["AA", "B6", "DL", "UA", "WN"]), "other")

# WN does not fly from JFK, and `origin` never varies within a site. No site could fit this model alone.
study = fedshot.draft_study(
    flights,
    "late ~ hour + log(distance) + C(airline, Treatment('other')) + C(origin)",
    family="logistic",
    worker_column="origin",
)

with (
    tempfile.TemporaryDirectory() as folder,
    Aggregator(study, Path(folder, "study.db"), "127.0.0.1:0") as aggregator,
):
    for airport, own_rows in flights.groupby("origin"):
        receipt = send(own_rows, airport, aggregator.address, outbox=folder)
        print(f"{airport} sent {receipt.max_payload_bits:,} bits about {len(own_rows):,} flights")
    fit = fedshot.Fit(aggregator.result(), aggregator.plan)

print(f"\n{fit.summary()}\n")
[chance] = fit.predict({"hour": [19], "distance": [2475], "airline": ["B6"], "origin": ["JFK"]})
print(f"A 2,475-mile B6 flight that leaves JFK at 19:00 is late with probability {chance:.2f}")
