"""The worker: reads rows, encodes one signal and sends it."""
