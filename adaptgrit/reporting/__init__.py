"""What a run tells of itself: report.html, and the trackers."""
