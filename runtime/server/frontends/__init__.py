"""The protocols of chat front ends, and what they share.

`intents` has the rules for what a client's copy of a conversation may mean. `following` reads a
turn in batches, and `replies` has the pure parts of showing one. A protocol adds a parser of its
requests, built on `shapes`, a pure encoder of events, and its routes.
"""
