"""Resolves data entries (paths, globs and Hub names) to sources, and reads their rows."""
