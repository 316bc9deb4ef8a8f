"""A graph as source code or as a spreadsheet, one language a file."""
