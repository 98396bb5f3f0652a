"""Shows the checks and their results: in a terminal, as a web page, as JSON and as docs."""
