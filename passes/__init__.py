"""The traced step, the passes over it, the plan's schema, and the runtime that carries it out."""
