"""Side-by-side benchmarks. Run each from the repository's root, as `python -m benches.NAME --help`."""
