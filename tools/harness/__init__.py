"""Real agent CLIs, loopback providers and an OTLP sink, for the demo, tests and benchmarks."""
