"""Two hosts on one machine, as network namespaces."""

import contextlib
import os
import subprocess

FIRST_ADDRESS = "192.0.2.1"


@contextlib.contextmanager
def two_hosts(ip="ip", rate=None):
    """Command prefixes for two hosts on one wire. They have one host name, and each its own /dev/shm.

    `rate`, such as `"1gbit"`, limits the wire in each direction.
    """
    names = [f"fabricore-{os.getpid()}-{number}" for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if subprocess.run([ip, "netns", "add", name], capture_output=True).returncode:
                raise PermissionError("needs the right to make network namespaces")
            stack.callback(subprocess.run, [ip, "netns", "delete", name], check=True)
        commands = [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            steps = [f"address add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up"]
            commands += [f"-n {name} {step}" for step in steps]
            if rate:
                commands.append(
                    f"netns exec {name} tc qdisc add dev wire root tbf rate {rate} burst 256kb latency 50ms"
                )
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        # With no name server in reach, torch's reverse look-ups should fail at once.
        own_memory = 'mount -t tmpfs none /dev/shm && mount --bind /dev/null /etc/resolv.conf && exec "$@"'
        yield [[ip, "netns", "exec", name, "sh", "-c", own_memory, "-"] for name in names]
