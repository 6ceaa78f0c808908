"""The Windows side of `vecenv.system`."""
