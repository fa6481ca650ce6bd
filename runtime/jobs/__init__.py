"""Background work on conversations: summaries, embeddings and retention.

The summarizer and the indexer each decide what a session needs, and leave when to run it to a
`JobQueue`. They read storage and propose writes, which storage refuses if the session has changed.
"""
