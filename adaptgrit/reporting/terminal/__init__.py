"""All that is drawn in a terminal or a notebook. Other packages log, or report through a callable."""
