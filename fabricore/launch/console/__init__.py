"""How a rank reaches the user, who is at the caller's terminal, in its notebook, or in pytest.

The caller's supervisor listens on a Unix socket (`server`). Any process of the launch may connect to it, a loader
worker too. One connection serves one purpose (`messages`): to show an object in the notebook (`display`), or one stop
of pdb (`debugger`). `host` has what differs between the places where the user can be.
"""
