"""All terminal and notebook output. Other packages only log, or report through a callback."""
