"""The control plane, which runs over the key-value store: who is here, who has failed and who is late."""

from fabricore._utils.env import check_platform

# Every part that needs Unix imports this package, and would otherwise fail on a missing module such as `fcntl`.
check_platform()
