from vecenv.buffers.config import require_room

__all__ = ["require_room"]
