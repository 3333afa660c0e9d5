"""Print one table of doc/accuracy.md or doc/speed.md.

    python benchmarks/run.py TABLE DATA [OPTIONS]

DATA is the folder of the benchmark sets; doc/accuracy.md says how to make it. Tables
marked * need none. `TABLE --help` lists a table's options.
"""

import argparse
import inspect
import os
import sys
from importlib import import_module
from pathlib import Path

# The table "a-b" is the function `a_b_table` of its module. That function's argument
# `folder` is DATA, and its other arguments are the options.
TABLES = {
    "classify": {
        "archives": "the default classifier on the UCR and UEA archives",
        "large": "the same on Crop",
        "eight-sets": "the same on eight sets, beside hmmlearn and MiniRocket",
        "five-a-class": "the same from five sequences a class",
        "lost-frames": "the same with half of the frames lost",
        "calibration": "how well its probabilities are calibrated",
        "ablation": "what each of its parts is worth",
        "networks": "banks of diffusion networks beside banks of HMMs",
        "lip-reading": "the protocol of the paper's Table 1",
        "explanations": "* whether `explain` finds a planted mark",
    },
    "adapt": {
        "adapting": "errors after `partial_fit` on a new speaker",
        "new-classes": "flagging unknown classes, and adding them",
    },
    "recordings": {
        "faults": "accuracy under padding, glitches and broken sensors",
        "static-columns": "accuracy with columns that never change",
        "invariances": "changes of the input that should change nothing",
        "clean-data": "what the cleaning does to clean sets",
        "intensive-care": "sparse series, beside gradient boosting",
    },
    "streams": {
        "streams": "frames labelled right, beside a random forest",
        "connected-words": "word error rates of `decode`",
        "live": "accuracy and calibration while a sequence arrives",
    },
    "clustering": {"clusters": "clusters of the archives, beside k-means"},
    "anomalies": {
        "odd-frames": "anomalies within streams",
        "odd-recordings": "whole recordings that are anomalous",
    },
    "forecasts": {"forecasts": "forecasts and filled gaps, beside a VAR(4)"},
    "dynamics": {
        "free-runs": "public benchmarks of system identification",
        "limit-cycles": "* forecasts of two non-linear oscillators",
        "oscillator": "* a damped oscillator at random times",
        "state-noise": "* noise that depends on the state",
    },
    "estimation": {
        "regimes": "* how often confidence intervals cover the truth",
        "regime-speed": "* the time of a regime model, beside statsmodels",
        "solvers": "Viterbi and gradient training beside EM",
    },
    "speed": {
        "hmm-speed": "an HMM beside hmmlearn, pomegranate and dynamax",
        "other-speed": "one prediction, a mixture and a network, beside peers",
        "impute-speed": "filling gaps with switching diffusions",
        "kalman-speed": "a linear network beside statsmodels and dynamax",
        "fisher-speed": "`FisherScores` beside MiniRocket",
        "live-speed": "live answers beside `predict`",
        "kernels": "compiled loops beside the arithmetic limit",
    },
    "scaling": {
        "start-up": "the wait for compiling",
        "two-cores": "what densities gain from a second core",
        "default-two-cores": "what the default classifier gains from it",
        "growth": "time and memory of densities, as the data grows",
        "default-growth": "* the same for the default classifier",
        "dask": "the default classifier on a local cluster",
    },
}
MODULES = {name: module for module, tables in TABLES.items() for name in tables}


def listing():
    lines = [__doc__]
    for module, tables in TABLES.items():
        lines += [f"{module}.py", *(f"  {name:19}{tables[name]}" for name in tables)]
    return "\n".join(lines)


def parse(name, table, words):
    """Return the table's arguments. Each option has the type of its default."""
    parser = argparse.ArgumentParser(f"run.py {name}", description=table.__doc__)
    parameters = dict(inspect.signature(table).parameters)
    needs_data = parameters.pop("folder", None) is not None
    nargs = None if needs_data else "?"
    parser.add_argument("folder", type=Path, nargs=nargs, metavar="DATA")
    for option, parameter in parameters.items():
        default = parameter.default
        if isinstance(default, bool):
            kind = {"action": "store_true"}
        elif isinstance(default, tuple | list):
            kind = {"nargs": "+", "type": type(default[0]) if default else str}
        else:
            kind = {"type": type(default)}
        flag = "--" + option.replace("_", "-")
        parser.add_argument(flag, default=default, help=f"default: {default}", **kind)
    arguments = vars(parser.parse_args(words))
    if not needs_data:
        del arguments["folder"]
    return arguments


def main(name="--help", *words):
    if name in ("-h", "--help"):
        print(listing())
        return
    if name not in MODULES:
        sys.exit(f"There is no table named {name}.\n\n{listing()}")
    # The times are those of one thread. BLAS reads these when NumPy is imported.
    for library in "OMP", "OPENBLAS", "MKL":
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")
    table = getattr(import_module(MODULES[name]), f"{name.replace('-', '_')}_table")
    try:
        table(**parse(name, table, words))
    except FileNotFoundError as error:
        sys.exit(f"{error}\nThe section Data of doc/accuracy.md describes each file.")


if __name__ == "__main__":
    main(*sys.argv[1:])
