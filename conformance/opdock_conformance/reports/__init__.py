"""A report in the terminal, as JUnit XML and as an HTML page."""
