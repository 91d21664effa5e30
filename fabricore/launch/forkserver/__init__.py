"""The processes between the caller and its ranks. This file imports nothing, because the reaper runs without torch."""
