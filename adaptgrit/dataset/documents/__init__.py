"""Reads Markdown, text, HTML, PDF and DOCX files, and splits them into passages."""
