"""Small helpers that know nothing of ranks. This file imports nothing, because the reaper runs without torch."""
