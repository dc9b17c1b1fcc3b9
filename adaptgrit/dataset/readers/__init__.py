"""Reads the rows of data files, Hub data sets and Python objects, whatever their format."""
