"""Reports on a run: the metrics log, report.html, experiment trackers, terminal output and `adaptgrit env`."""
