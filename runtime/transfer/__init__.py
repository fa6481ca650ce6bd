"""Export and import, through the `Storage` contract alone.

docs/cli.md describes our own format, and docs/importing.md the others.
"""
