"""Shows results to people: report.html, the terminal's output, and `adaptgrit env`."""
