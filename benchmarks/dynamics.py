"""Free runs of the default network on public benchmarks of non-linear dynamics.

Prints the first table of doc/dynamics.md. Only `n_hidden` and the inputs are given.
"""

import time

import numpy as np
from common import parser, print_table

from skdiffusion import DiffusionNetworkDensity

DRIVEN = {"silverbox": (1000, "mV"), "cascaded_tanks": (1, "V"), "emps": (1000, "mm")}
MODELS = {"linear": {"n_fast_units": 0, "horizon": 1}, "default": {}}


def load(folder, name):
    file = np.load(folder / "dynamics" / f"{name}.npz")
    return file, np.split(file["frames"].astype(float), file["lengths"].cumsum()[:-1])


def driven(folder, name, settings):
    """Return the fit, and the root mean squared error of a run from the input alone."""
    file, X = load(folder, name)
    n_seen, (factor, unit) = int(file["n_init"]), DRIVEN[name]
    network = DiffusionNetworkDensity(4, input_columns=0, **settings).fit(X[:1])
    errors = []
    for x in X[1:3]:
        (ahead,) = network.forecast([x[:n_seen]], len(x) - n_seen, inputs=x[n_seen:, 0])
        errors.append(factor * np.sqrt(np.mean((ahead.mean - x[n_seen:, 1:]) ** 2)))
    return network, "; ".join(f"{error:.3g}" for error in errors) + f" {unit}"


def walking(folder, name, settings):
    """Return the fit, and the mean squared error of 297 frames after three."""
    file, X = load(folder, name)
    train, test = (np.array(X)[file["fold"] == fold] for fold in (-1, 0))
    network = DiffusionNetworkDensity(6, **settings).fit(train)
    ahead = np.array([part.mean for part in network.forecast(test[:, :3], 297)])
    return network, f"{np.mean((ahead - test[:, 3:]) ** 2):.3g}"


def rows(folder, seeds):
    for name in *DRIVEN, "walking":
        for label, settings in MODELS.items():
            for seed in seeds:
                start, job = time.process_time(), driven if name in DRIVEN else walking
                network, error = job(folder, name, settings | {"random_state": seed})
                sizes = network.n_fast_units_, network.horizon_
                yield (
                    name,
                    label,
                    seed,
                    error,
                    *sizes,
                    f"{time.process_time() - start:.1f}",
                )


def main():
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = options.parse_args()
    header = "Set", "Drift", "Seed", "Error", "Fast units", "Horizon", "CPU seconds"
    print_table(header, rows(args.data, args.seeds))


if __name__ == "__main__":
    main()
