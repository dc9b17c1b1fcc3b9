"""From the fields of a row to examples."""
