"""Runs every benchmark on generated input, each in its own process, and prints the speedups."""

import subprocess
import sys
from argparse import ArgumentParser
from importlib.util import find_spec

from benchmarks.common import describe_hardware

BENCHMARKS = (
    "scoring", "maps", "training", "runs", "gcnet", "relation", "bagnet map", "bagnet step",
    "rcnn detection", "rcnn proposals", "startup", "inference", "waiting", "scale index",
    "scale scoring",
)  # fmt: skip


def main() -> None:
    parser = ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument(
        "--peer", metavar="PYTHON", help="Python with opencv-contrib-python-headless"
    )
    options = parser.parse_args()
    names = {name.split()[0] for name in BENCHMARKS}
    if unknown_names := set(options.only) - names:
        parser.error(f"NAME must be one of {sorted(names)}, got {unknown_names.pop()!r}")
    missing_requirements = {
        "maps": not find_spec("pytorch_grad_cam") and "pytorch-grad-cam",
        "rcnn proposals": not options.peer and "--peer",
    }
    print(hardware_description := describe_hardware(), flush=True)
    failed_names = []
    for name in BENCHMARKS:
        module, *arguments = name.split()
        if options.only and module not in options.only:
            continue
        if missing_requirements.get(name):
            print(f"\n{name}: skipped, requires {missing_requirements[name]}", flush=True)
            continue
        arguments += ["--peer", options.peer] * (name == "rcnn proposals")
        command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
        completed = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(
            f"\n{name}:\n{completed.stdout.replace(hardware_description, '').strip()}", flush=True
        )
        failed_names += [name] * bool(completed.returncode)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
