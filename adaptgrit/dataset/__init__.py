"""From files to the packed batches of a step."""
