"""Models, and the engine that trains them."""
