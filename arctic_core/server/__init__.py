"""`arctic-rl serve`: our engine behind Cortex Training's REST API. Needs the `server` extra."""
