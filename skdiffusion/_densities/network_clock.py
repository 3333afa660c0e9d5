"""A network's clock: its choice from the arguments, and its fitted attributes."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.course import learn_course, sample_of, suitable_clock
from skdiffusion._core.clock.space import ClockParams, Space
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Course, Summary
from skdiffusion._densities.network_arguments import (
    NetworkArguments,
    is_auto,
    rules_out_clock,
    tick_of,
)
from skdiffusion._input.arguments import check_values


def course_of(
    network: NetworkArguments, summary: Summary, data: Sequences, codes: Array | None
) -> Course | None:
    """Choose the clock, if any, for all the classes that `codes` number."""
    clock, n_hidden = network.clock, network.n_hidden
    if is_auto(clock):
        # Outside a bank, hidden units are asked for to learn dynamics.
        is_free = is_auto(n_hidden) or (summary.is_shared and n_hidden != 0)
        clock = clock if is_free and codes is not None else False
    if not clock or rules_out_clock(network):
        return None
    classes = sample_of(data, np.zeros(len(data), np.intp) if codes is None else codes)
    if not (clock := suitable_clock(classes, summary) if is_auto(clock) else clock):
        return None
    require_memory(20.0 * len(summary.scale) ** 2, "A clock on this many features")
    n_units = None if is_auto(n_hidden) else int(n_hidden)
    return learn_course(classes, summary, n_units, is_cyclic=clock == "cyclic")


def clock_attributes(
    network: NetworkArguments, space: Space, params: ClockParams
) -> dict[str, Array]:
    """Return the fitted attributes, by their names."""
    return {
        "clock_path_": space.restored(params.path),
        "clock_speed_": np.array(params.speed / space.summary.step / tick_of(network)),
        "clock_basis_": space.loadings.copy(),
        "clock_noise_": params.noise,
    }


def load_clock(network: NetworkArguments, space: Space) -> ClockParams:
    """Invert `clock_attributes`; a user may have set them."""
    n, m = space.n_points, space.course.n_correlated
    path, speed, noise = (
        check_values(getattr(network, name), name, shape, sign=sign)
        for name, shape, sign in (
            ("clock_path_", (n, len(space.live)), None),
            ("clock_speed_", (), "positive"),
            ("clock_noise_", (n, m, m), None),
        )
    )
    speed = speed * space.summary.step * tick_of(network)
    path = space.standardised(path) @ space.course.basis
    return ClockParams(path, noise, float(speed))
