"""The store under every buffer: a ring of rows that point into pools of frames. It has no lock and no policy."""
