"""The Linux and macOS side of `vecenv.system`."""
