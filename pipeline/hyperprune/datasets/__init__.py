"""Listing the user's folders, tables and video lists. Imports no torch."""
