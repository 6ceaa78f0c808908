"""The work of `vecenv check`: `trial` drives an env in worker processes, where `audit` examines it."""
