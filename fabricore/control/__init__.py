"""The control plane, which runs over the key-value store: who is here, who has failed and who is late."""
