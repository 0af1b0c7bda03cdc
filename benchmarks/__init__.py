"""Races between streampca and its peers. Run `python -m benchmarks --help`."""
