"""Steps that come from other processes, in chunks."""
