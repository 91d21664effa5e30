"""Launching from inside a job of Hydra, which is imported only if the script has imported it.

Run again with the same arguments, a Hydra script would make an output folder for each rank, and in a multirun would
repeat the whole sweep. So the other ranks are told to run just the caller's job, in the caller's folder.
"""

import argparse
import os
import sys
from dataclasses import dataclass
from typing import Any

from fabricore._utils.python_compat import frames_of_all_threads

# The flags of Hydra's command line that say where the configuration is.
_CONFIG_FLAGS = (("--config-name", "-cn"), ("--config-path", "-cp"), ("--config-dir", "-cd"))


@dataclass(frozen=True)
class HydraJob:
    """Identifies one call of the function that `hydra.main` has decorated."""

    # The working directory from before `hydra.job.chdir`.
    first_directory: str
    output_directory: str
    # The job's number in a multirun.
    number: int | None


def hydra_config() -> Any:
    """What `HydraConfig.get()` returns, or `None` outside Hydra."""
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module is not None and module.HydraConfig.initialized() else None


def current_job() -> HydraJob | None:
    """The job that `hydra.main` is running in this process, if it is running one."""
    config = hydra_config()
    if config is None:
        return None
    # A script that composes its configuration may set `HydraConfig` too, but its command line is not Hydra's.
    if not {"hydra.main", "hydra.core.utils"} <= {frame.f_globals.get("__name__") for frame in frames_of_all_threads()}:
        return None
    number = config.job.num if "num" in config.job else None
    return HydraJob(config.runtime.cwd, config.runtime.output_dir, number)


def arguments_for(job: HydraJob) -> list[str]:
    """The script's arguments for a process that runs only `job`, which must be the current one."""
    config = hydra_config()
    parser = argparse.ArgumentParser(add_help=False)
    for flags in _CONFIG_FLAGS:
        parser.add_argument(*flags, dest=flags[0])
    given = vars(parser.parse_known_args(sys.argv[1:])[0])
    # Where two overrides have one key, the later one counts. Only the caller writes the files in `.hydra`.
    settings = ["hydra.mode=RUN", "hydra.output_subdir=null"]
    if job.number is None:
        # As the caller has it, because the user's configuration may refer to it.
        is_output = os.path.abspath(os.path.join(job.first_directory, config.run.dir)) == job.output_directory
        settings.append(f"hydra.run.dir={_quoted(config.run.dir if is_output else job.output_directory)}")
    else:
        settings += [
            f"hydra.run.dir={_quoted(job.output_directory)}",
            f"hydra.sweep.dir={_quoted(config.sweep.dir)}",
            f"hydra.job.num={job.number}",
            f"hydra.job.id={_quoted(config.job.id)}",
        ]
    flags_given = [f"{flag}={value}" for flag, value in given.items() if value is not None]
    # In a multirun, `overrides.task` has this job's values and not the sweep's lists.
    overrides = sys.modules["omegaconf"].OmegaConf.to_container(config.overrides, resolve=False)
    return [*flags_given, *overrides["task"], *overrides["hydra"], *settings]


def _quoted(value: object) -> str:
    """Text as the value of an override. Folder names often hold `=` and `,`, which the grammar gives a meaning."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(str(value), Quote.single).with_quotes()
