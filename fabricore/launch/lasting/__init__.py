"""`fabric.start()`: ranks that stay up, and run one function after another."""
