"""What batches and the store are made of: large arrays, users' values, and infos as flat columns."""
