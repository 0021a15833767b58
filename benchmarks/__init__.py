"""Races stepfn against its peers. From the checkout: `python -m benchmarks --help`."""
