"""Adapters to other libraries. Import the one you need: each loads its library."""
