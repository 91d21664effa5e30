"""What a rank that is no fork of the caller takes over from it. Each part has a `capture` and an `apply`."""
