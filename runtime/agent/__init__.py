"""An agent, and the loop of one turn. Nothing here can reach a store."""
