"""The two files that every checkpoint carries. The package copies them, and never imports them."""
