"""What FSDP and tensor parallelism need beyond torch: checks, mixed precision, and whole copies of a module."""
