"""The `fabricore` command and its subcommands.

Each subcommand imports what it needs when it runs, so that `--help` and `--version` do not wait for torch.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from fabricore import __version__
from fabricore._utils.env import where_unset
from fabricore.errors import FabricoreError

_EXIT_INTERRUPTED = 130  # What a shell reports for Ctrl-C: 128 plus the number of SIGINT.
# For several nodes, where neither a flag nor the environment says otherwise. The port is torchrun's default.
_DEFAULT_RENDEZVOUS = {"MASTER_PORT": "29400", "MASTER_ADDR": "127.0.0.1", "NODE_RANK": "0"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fabricore",
        description="Run PyTorch code on several ranks.",
        epilog="Exit codes: 0 for success, 1 for a failure or a difference, 2 for bad usage, 3 if compare cannot tell.",
    )
    parser.add_argument("--version", action="version", version=f"fabricore {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, summary: str, more: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}. {more}", allow_abbrev=False
        )

    run = command(
        "run",
        "run a script on every rank, through torchrun",
        "The script need not call launch(). Flags go before the script; what follows it is the script's own.",
    )
    _add_world_flags(run, "1", is_elastic=True)
    run.add_argument("--strategy", help="a strategy name such as ddp or fsdp (default: the script's, else ddp)")
    run.add_argument("--precision", help="such as 32-true or bf16-mixed (default: the script's)")
    run.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=int,
        default=0,
        metavar="N",
        help="how often to start the ranks again after a failure (default: 0)",
    )
    run.add_argument("script", help="a Python file")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    check = command(
        "check",
        "verify every collective, and measure latency and bandwidth",
        "Launches ranks, or joins those of torchrun, srun or mpiexec. Run it first on a new cluster.",
    )
    _add_world_flags(check, "the launcher's ranks, else every GPU, else 2")
    check.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="how long to wait for a rank (default: 120)"
    )

    compare = command(
        "compare",
        "find where a script on several ranks first differs from one process",
        "The script needs no edit, and runs on the CPU. Exits with 0 if they agree, 1 if not, and 3 if it cannot tell.",
    )
    compare.add_argument("--devices", type=int, default=2, metavar="N", help="how many ranks (default: 2)")
    compare.add_argument("--steps", type=int, default=3, metavar="N", help="of each optimizer (default: 3)")
    compare.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="NAME",
        help="a difference that is meant: batchnorm, samples, draws, settings or scale (may be repeated)",
    )
    compare.add_argument("script", help="a Python file")
    compare.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    consolidate = command("consolidate", "turn a sharded checkpoint into one file", "Needs no ranks and no GPU.")
    consolidate.add_argument("source", help="the folder of a sharded checkpoint")
    consolidate.add_argument("destination", nargs="?", help="the file to write (default: SOURCE.consolidated)")
    consolidate.add_argument("--output-file", "--output_file", metavar="FILE", help="the same as destination")
    return parser


def _add_world_flags(parser: argparse.ArgumentParser, default_devices: str, is_elastic: bool = False) -> None:
    """Add the flags for devices and nodes, which `run` and `check` share."""
    parser.add_argument("--accelerator", help="cpu, cuda, gpu, mps or auto (default: auto)")
    parser.add_argument(
        "--devices",
        help=f'ranks on this node: a count, GPU indices such as "0,2", or auto (default: {default_devices})',
    )
    parser.add_argument(
        "--num-nodes",
        "--num_nodes",
        type=_count_or_range if is_elastic else int,
        metavar="N",
        help=f"how many nodes run this command{', or MIN:MAX if they may come and go' * is_elastic} (default: 1)",
    )
    parser.add_argument(
        "--node-rank", "--node_rank", type=int, metavar="N", help="this node's number, from 0 (default: NODE_RANK)"
    )
    parser.add_argument(
        "--main-address", "--main_address", metavar="HOST", help="the address of node 0 (default: MASTER_ADDR)"
    )
    parser.add_argument(
        "--main-port",
        "--main_port",
        type=int,
        metavar="PORT",
        help="a free port on node 0 (default: MASTER_PORT, else any on one node and 29400 on several)",
    )


def _count_or_range(text: str) -> int | range:
    least, colon, most = text.partition(":")
    if not (least.isdecimal() and (not colon or (most.isdecimal() and 0 < int(least) <= int(most)))):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of nodes nor a range such as 1:4")
    return range(int(least), int(most) + 1) if colon else int(least)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `fabricore` command.

    Args:
        arguments: The command line without the program's name. By default, that of this process.

    Returns:
        The exit code: 0 for success, 1 if the job or the check failed, 2 for bad usage, 3 if `compare` cannot
        tell, and 130 after Ctrl-C.

    Raises:
        SystemExit: For `--help`, for `--version`, and for a command line that cannot be parsed.

    Example:
        >>> main(["run", "--devices", "2", "train.py", "--epochs", "3"])
        0
    """
    options = _parser().parse_args(arguments)
    try:
        commands = {"run": _run, "check": _check, "compare": _compare, "consolidate": _consolidate}
        return commands[options.command](options)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except (FabricoreError, OSError, TypeError, ValueError) as error:
        print(f"fabricore {options.command}: error: {error}", file=sys.stderr)
        # A `ValueError` from `consolidate` is about the checkpoint and not about the command line.
        return 2 if isinstance(error, TypeError | ValueError) and options.command != "consolidate" else 1


def _export_rendezvous(options: argparse.Namespace) -> None:
    """Turn the flags that say where the nodes meet into the variables that `Fabric` and torchrun read."""
    from fabricore.launch.cluster import node_rank_by_hand

    if options.num_nodes is None:
        # On node 0 too, where `check` would otherwise pass without having reached any other node.
        if (node_rank := node_rank_by_hand()) is not None and (node_rank > 0 or options.command == "check"):
            raise ValueError(f"NODE_RANK={node_rank} is set, so say with --num-nodes how many nodes are to meet.")
        options.num_nodes = 1
    flags = {"NODE_RANK": options.node_rank, "MASTER_ADDR": options.main_address, "MASTER_PORT": options.main_port}
    os.environ.update({name: str(value) for name, value in flags.items() if value is not None})
    if isinstance(options.num_nodes, range):
        if options.node_rank is not None:
            raise ValueError("With a range of nodes, they are numbered as they meet. Leave out --node-rank.")
    elif options.node_rank is not None and not 0 <= options.node_rank < options.num_nodes:
        raise ValueError(f"--node-rank={options.node_rank} does not fit --num-nodes={options.num_nodes}.")
    if options.num_nodes != 1:
        os.environ.update(where_unset(_DEFAULT_RENDEZVOUS))


def _run(options: argparse.Namespace) -> int:
    """`fabricore run`: check the flags once, and start the script on every rank through torchrun."""
    if not os.path.isfile(options.script):
        raise ValueError(f"There is no script {options.script!r}.")
    from fabricore.fabric import Fabric
    from fabricore.launch import flags
    from fabricore.launch.torchrun import run_script
    from fabricore.strategies.config import resolve_settings
    from fabricore.strategies.registry import make_strategy

    _export_rendezvous(options)
    is_elastic = isinstance(options.num_nodes, range)
    settings = resolve_settings(
        options.accelerator or "auto",
        options.devices or 1,
        1 if is_elastic else options.num_nodes,
        max_restarts=options.max_restarts,
    )
    # This raises for an unknown precision, which would otherwise fail on every rank.
    Fabric(accelerator="cpu", strategy="single_device", precision=options.precision)
    one_process = options.strategy not in (None, "auto") and make_strategy(options.strategy).runs_in_one_process
    names = ("accelerator", "strategy", "devices", "precision")
    os.environ.update(flags.as_variables({name: getattr(options, name) for name in names}))
    local_ranks = 1 if one_process else len(settings.devices)
    return run_script(
        [options.script, *options.arguments],
        local_ranks,
        options.num_nodes if is_elastic else settings.num_nodes,
        settings.node_rank,
        settings.max_restarts,
    )


def _check(options: argparse.Namespace) -> int:
    """`fabricore check`: try every collective on real ranks, and print the report."""
    from fabricore._utils.accelerator import accelerator_type
    from fabricore.cli.check import examine
    from fabricore.fabric import Fabric
    from fabricore.launch.cluster import find_outer_world

    _export_rendezvous(options)
    has_own_size = find_outer_world() is not None or (options.accelerator != "cpu" and accelerator_type() is not None)
    fabric = Fabric(
        accelerator=options.accelerator or "auto",
        strategy="ddp",
        devices=options.devices or ("auto" if has_own_size else 2),
        num_nodes=options.num_nodes,
        timeout=options.timeout,
    )
    report, passed = fabric.launch(examine)
    # Under an outer launcher every rank gets here, and only one should print.
    if fabric.is_global_zero or find_outer_world() is None:
        print(report)
    return 0 if passed else 1


def _compare(options: argparse.Namespace) -> int:
    """`fabricore compare`: run the first steps of a script on ranks and in one process, and print the verdict."""
    if not os.path.isfile(options.script):
        raise ValueError(f"There is no script {options.script!r}.")
    # Scripts choose a GPU if they see one.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from fabricore.testing.compare.verdict import CannotTell, compare_script

    try:
        print(compare_script([options.script, *options.arguments], options.devices, options.steps, options.allow))
    except (AssertionError, CannotTell) as verdict:
        print(verdict)
        return 1 if isinstance(verdict, AssertionError) else 3
    return 0


def _consolidate(options: argparse.Namespace) -> int:
    """`fabricore consolidate`: write a sharded checkpoint as one file."""
    from fabricore.checkpoint.sharded import consolidate

    destination = options.destination or options.output_file or f"{options.source.rstrip('/')}.consolidated"
    consolidate(options.source, destination)
    print(f"Wrote {destination}")
    return 0
