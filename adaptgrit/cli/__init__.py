"""The command line. Only this folder exits."""
