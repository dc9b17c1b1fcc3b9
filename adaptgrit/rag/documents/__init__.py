"""Reads PDF, Word, HTML, Markdown and text files, and splits them into passages."""
