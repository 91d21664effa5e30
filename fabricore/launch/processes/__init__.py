"""What runs inside a rank that `launch(fn)` started, and what the caller sends to it."""
