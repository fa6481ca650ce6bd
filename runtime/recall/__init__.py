"""Search over stored messages. An index holds one session or one scope, and nothing else."""
