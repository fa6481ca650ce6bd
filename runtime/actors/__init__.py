"""Long-lived, stateful workers: mailboxes, timers and a supervisor."""
