"""Reports on a run: report.html, experiment trackers and terminal output."""
