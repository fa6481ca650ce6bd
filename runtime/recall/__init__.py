"""Search over stored messages, by words and by meaning, in indexes that are kept in memory.

`finder.py` is the way in. It borrows an index from `index_cache.py`, and `index.py` brings that up
to date with storage. The vectors that it loads are computed by `jobs/indexer.py`.
"""
