"""Export and import, through the `Storage` contract alone. docs/cli.md describes the formats."""
