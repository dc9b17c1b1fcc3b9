"""Parses the fields of a row into examples, for each supported data layout."""
