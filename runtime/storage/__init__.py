"""Where conversations are kept.

The rules are written once, in `writes`, against a `Ledger`. A backend only loads ledgers and
saves what changed in them, atomically.
"""
