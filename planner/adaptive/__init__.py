"""`within`: describe each call, and run it under a cached plan that covers it, or a new one."""
