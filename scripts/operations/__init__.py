"""Checks the server as it is run in production: scraped, behind a router, and under long rough use.

Run `python -m scripts.operations [CHECK ...]` from the repository root. Each check starts its parts on loopback.
"""
