"""Settings: declared, read and checked without importing torch."""
