"""Stubs generated from proto/fedshot.proto by `make stubs`."""
