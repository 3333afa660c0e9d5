"""Two passes over a recording: causal densities cut it, and the whole bank labels."""

from __future__ import annotations

import numpy as np

from skdiffusion._bank.live import connected, pauses
from skdiffusion._bank.live.connected import PAUSE, Segments, WordLoop
from skdiffusion._bank.live.reader import Reader
from skdiffusion._core.hmm.model import HMM, require_possible
from skdiffusion._core.sequences import Sequences

# Frames are not independent, so a word has to cost more than its prior. The unit is
# that of the bank's sharpness: the usual length times the root of the features.
_WORD_PENALTY = 0.25
_PLAIN_PENALTY = 0.07  # without an outline, a frame says much less about its class
_LEAST_PAUSE = 0.1  # of the usual length of a word
_PAUSE_STATES = (2, 10)  # a variance takes two frames; more states only cost time


def decode(reader: Reader, data: Sequences, n_jobs: int | None) -> list[Segments]:
    """Return the words of each recording, in its own frames."""
    if not all(isinstance(handle.model, HMM) for handle in reader.handles.values()):
        raise TypeError(
            "decode needs members that are HMMs or densities of frames, whose chains "
            "it joins. For diffusions, use HMMDensity(emission="
            "DiffusionNetworkDensity(0))."
        )
    least = int(np.clip(_LEAST_PAUSE * reader.summary.length, *_PAUSE_STATES))
    loop = _loop(reader, least)
    recordings = (data.take(np.array([index])) for index in range(len(data)))
    return [
        _relabelled(reader, each, _cut(reader, loop, least, each), n_jobs)
        for each in recordings
    ]


def _is_outlined(reader: Reader) -> bool:
    return all(connected.has_outline(h.params.chain) for h in reader.handles.values())


def _loop(reader: Reader, least: int) -> WordLoop:
    """Join the chains of the classes and, last, that of a pause."""
    length = reader.summary.length
    penalty = _WORD_PENALTY if _is_outlined(reader) else _PLAIN_PENALTY
    penalty *= length * np.sqrt(reader.causal.plan.n_varying)
    chains = {
        code: connected.with_exit(handle.params.chain, length)
        for code, handle in reader.handles.items()
    }
    entries = {code: np.log(reader.priors[code]) - penalty for code in chains}
    chains[PAUSE], entries[PAUSE] = pauses.pause_chain(least), -penalty / 2
    return WordLoop.join(chains, entries)


def _cut(reader: Reader, loop: WordLoop, least: int, recording: Sequences) -> Segments:
    """Find the words of one recording."""
    data, handles = reader.described(recording), list(reader.handles.values())
    log_density = np.vstack([h.model.log_density(h.params, data) for h in handles])
    if handles[0].model.is_symbolic:  # a code has no distance to be still in
        never = np.full((least, len(data.frames)), -np.inf)
        found = loop.best(np.vstack([log_density, never]))
    else:
        scale = reader.summary.scale
        n_levels = len(scale) // (1 if reader.ensemble.companions is None else 2)
        found = pauses.with_pauses(
            loop,
            log_density,
            data.frames,
            scale,
            n_levels,
            least,
            outlined=_is_outlined(reader),
        )
    n_states = max(len(handle.params.chain.end) for handle in handles)
    if np.isneginf(found.score) and len(data.frames) < n_states:
        # No chain is passed so quickly, but the whole bank judges any length.
        edges = np.array([0, len(recording.frames)])
        return Segments(found.score, np.zeros(1, dtype=np.int64), edges[:1], edges[1:])
    require_possible(np.array([found.score]), recording)
    is_word = found.codes != PAUSE
    starts, stops = (
        np.minimum(edges[is_word] * reader.block_size, len(recording.frames))
        for edges in (found.starts, found.stops)
    )
    return Segments(found.score, found.codes[is_word], starts, stops)


def _relabelled(
    reader: Reader, recording: Sequences, found: Segments, n_jobs: int | None
) -> Segments:
    """Give each word the class that the whole bank finds in its frames."""
    if not found.codes.size:
        return found
    rows = np.concatenate(list(map(np.arange, found.starts, found.stops)))
    words = recording.gather(rows, found.stops - found.starts)
    return found._replace(codes=reader.log_posteriors(words, n_jobs).argmax(axis=1))
