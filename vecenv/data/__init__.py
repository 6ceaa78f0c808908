"""What spaces and values are: their layout, their infos, and how they are copied, pickled and written as JSON."""
