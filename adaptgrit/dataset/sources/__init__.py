"""From the names given as data to rows of fields."""
