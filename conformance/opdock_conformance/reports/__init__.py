"""A report as a terminal table, JUnit XML and an HTML page."""
