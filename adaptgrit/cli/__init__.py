"""The command-line interface. Only this package turns errors into exit statuses."""
