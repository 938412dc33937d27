"""The weights that TiDAR adds to a backbone, and a forward that uses them."""
