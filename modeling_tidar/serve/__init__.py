"""`tidar serve`: the HTTP server."""
