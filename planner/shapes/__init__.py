"""A plan for each shape: describe a call, pick a plan that covers it, or plan for its bucket."""
