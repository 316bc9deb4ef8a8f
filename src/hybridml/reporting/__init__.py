"""A job's metrics and findings, and their output: terminal text, loggers and HTML pages."""
