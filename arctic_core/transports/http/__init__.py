"""The transport to Cortex Training's REST API, as Snowflake serves it and as `arctic-rl serve` does."""
