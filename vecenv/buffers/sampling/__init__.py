"""Which rows are drawn, and with what weights and goals."""
