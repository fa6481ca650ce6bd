"""Long-lived, stateful workers: mailboxes, timers and a supervisor.

`supervisor.py` spawns an actor. `runner.py` builds its instances, feeds them messages and restarts
them. `ref.py` is how everyone else reaches it. The runner and the ref share an `ActorState`.
"""
