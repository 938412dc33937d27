"""The paper's weights, its forward with masks, and its losses."""
