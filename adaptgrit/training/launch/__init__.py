"""Starts the processes of a run, and handles their signals and restarts."""
