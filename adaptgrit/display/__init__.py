"""Progress and tables. Only this folder draws."""
