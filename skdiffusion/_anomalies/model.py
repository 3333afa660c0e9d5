"""What a detector learns, and how it calibrates that on held-out data.

A `Judge` measures new data against some training data. The `Detector` fits one without
each fold, to learn what its measures are on normal data that it has not seen.

*Oddness* is the negative of a score. Here, sequences are *prepared*: standardised, with
blank frames in the gaps between their times, and with a density's surprise as inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Self

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics.pairwise import euclidean_distances

from skdiffusion._core.anomalies import scores, views
from skdiffusion._core.anomalies.scores import FrameScale
from skdiffusion._core.anomalies.views import Memory, View
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import from_time_zero
from skdiffusion._core.features.profiles import even_sample, ranks
from skdiffusion._core.features.trajectories import alignment, interpolated
from skdiffusion._core.fisher.patches import PatchScores
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps, summarise_robustly
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._persistence import stored_as

stored_as("sequences")(Sequences)
stored_as("memory")(Memory)
stored_as("frame scale")(FrameScale)

Fit = Callable[[Sequences], BaseDensity]

_N_FOLDS = 5
_BLOCKS = 1, 2, 4, 8, 16, 32
_LEAST_SPANS = 3  # of a patch, in the training data
_FEWEST_WHOLE = 3  # recordings; with fewer, stretches are held out
_FEWEST_DESCRIBED = 8  # recordings, for Fisher scores
_MOST_KNOWN = 200  # recordings whose Fisher scores new ones are compared with
_FRAMES_WEIGHT = 0.5  # in the score of a recording
_MANY = 20  # recordings; fewer long ones are judged in pieces
_N_PIECES, _LEAST_PIECE = 50, 32
_LONGEST_WHOLE = 2000  # frames
_LEAST_ALIGNMENT = 0.2
_TREND = 2.0, 0.3  # deviations from the first fifth to the last: any, and a steady rise
_LONGEST_GAP = 32  # steps; a longer one counts as no more
_FURTHEST = 1e4  # deviations
_CHUNK_VALUES = 1 << 17
_N_VARIED, _CROP, _BLANKED = 8, 0.25, 0.3  # sequences a fold, and how they are varied


@stored_as("judge")
@dataclass(frozen=True, eq=False)
class Judge:
    """Measures prepared sequences: by a memory of patches, or by a density.

    Attributes
    ----------
    center, scale : ndarray of shape (n_features,)
    step : float
        The usual time between frames.
    patches : PatchScores or None
        For whole recordings, if there were enough.
    costs : ndarray of shape (n_features,)
        What each feature usually takes from the density's log density.
    """

    center: Array
    scale: Array
    step: float
    memory: Memory | None = None
    patches: PatchScores | None = None
    density: BaseDensity | None = None
    costs: Array | None = None

    @property
    def hop(self) -> int:
        """The frames by which a sequence can be cut without moving any patch."""
        return max([8, *self.memory.blocks] if self.memory else [8])

    @property
    def reach(self) -> int:
        """How many frames before and after a frame have a say in its score."""
        own = views.reach(self.memory.blocks if self.memory else [])
        return -(-(own + 2 * scores.SMOOTHING) // self.hop) * self.hop

    def standardised(self, frames: Array) -> Array:
        """Return the features in deviations."""
        return np.asarray(
            np.clip((frames - self.center) / self.scale, -_FURTHEST, _FURTHEST)
        )

    def slots(self, elapsed: Array) -> Array:
        """Return how many steps some gaps between frames count as."""
        most = 1 if self.density else _LONGEST_GAP
        return np.asarray(np.clip(np.rint(elapsed / self.step), 1, most), np.int64)

    def surprise(self, log_density: Array, frames: Array) -> Array:
        """Return a measure that is alike whichever features a frame has."""
        is_seen = ~np.isnan(frames)
        counts = np.where(is_seen.any(axis=1), is_seen.sum(axis=1), np.nan)
        excess = np.minimum(-log_density - is_seen @ self.costs, _FURTHEST)
        return np.asarray(excess / np.sqrt(counts))[:, None]

    def prepared(
        self, data: Sequences, *, explains: bool = False
    ) -> tuple[Sequences, Array]:
        """Prepare validated sequences; also return the rows of the given frames."""
        inputs = None
        if self.density is not None:
            whole, parts = _log_densities(self.density, data, by_feature=explains)
            data = fitted(self.density).separate(data)
            inputs = self.surprise(whole, data.frames)
            if explains:  # each feature gets its share of the surprise
                shares = (
                    np.nan_to_num(-parts - self.costs).clip(0, _FURTHEST) ** 2 + 1e-12
                )
                inputs = np.hstack([inputs, shares / shares.sum(axis=1, keepdims=True)])
        slots = self.slots(self.step * gaps(data, self.step))
        result, rows = data.with_lengths(data.sum(slots)), slots.cumsum() - 1
        frames = np.full((len(result.frames), len(self.scale)), np.nan)
        frames[rows] = self.standardised(data.frames)
        return replace(result, frames=frames, inputs=inputs), rows

    def views(self, data: Sequences) -> list[View]:
        """Measure each frame and feature."""
        if self.memory is not None:
            return self.memory.views(data)
        assert data.inputs is not None
        return views.of_surprise(data, *np.hsplit(data.inputs, [1]))

    def measures(self, data: Sequences, oddness: Array) -> Array:
        """Return a row of measures for each sequence, whose frames have some oddness."""
        lengths = data.lengths[:, None]
        columns = [np.log(data.sum(oddness[:, None] ** 2) / lengths + 1e-4) / 2]
        if data.inputs is not None:
            columns.append(data.sum(np.nan_to_num(data.inputs[:, :1])) / lengths)
        if self.patches is not None:
            columns.append(np.vstack(list(data.map(self._distances))))
        return np.hstack(columns)

    def _distances(self, data: Sequences) -> Array:
        """Return the log distance, in Fisher scores, to the nearest training sequence."""
        known, units = self._known
        distances = euclidean_distances(self._roots(data) / units, known)
        return np.log(distances.min(axis=1, keepdims=True) + 1e-3)

    def _roots(self, data: Sequences) -> Array:
        assert self.patches is not None
        roots = self.patches.roots(interpolated(data)) - self.patches.center
        return np.asarray(roots, np.float64)

    @cached_property
    def _known(self) -> tuple[Array, Array]:
        """Their scores, in the units that give each kind of patch the same say."""
        assert self.memory is not None and self.patches is not None
        data, sizes = self.memory.data, self.patches.group_sizes
        roots = self._roots(data.take(even_sample(len(data), _MOST_KNOWN)))
        powers = np.add.reduceat((roots**2).mean(axis=0), sizes.cumsum() - sizes)
        units = np.repeat(np.sqrt(powers + 1e-6), sizes)
        return roots / units, units


@stored_as("detector")
@dataclass(frozen=True, eq=False)
class Detector:
    """A judge, and the scale of its measures on held-out data.

    Attributes
    ----------
    data, groups
        The training sequences that are kept, as they were given, and their groups.
    piece : int
        The usual length of what is judged as a whole. Longer recordings are cut.
    slopes : ndarray of shape (2, n_measures)
        How each measure changes with the log of a short length, and with missing entries.
    scales : list of (float, float)
        Of each measure.
    held_out : dict
        The oddness that each training sequence had while it was held out, by its digest.
    """

    data: Sequences
    groups: Array | None
    judge: Judge
    frame_scale: FrameScale
    piece: int
    slopes: Array
    scales: list[tuple[float, float]]
    held_out: dict[str, float]

    @classmethod
    def learn(
        cls,
        data: Sequences,
        groups: Array | None,
        fit: Fit | None,
        seed: int,
        n_jobs: int | None,
    ) -> tuple[Self, Array, Array]:
        """Also return the held-out oddness of frames, and of recordings or their pieces."""
        judge, is_aligned, piece = _first_judge(data, fit)
        parts, folds = _held_out(data, groups)

        def learned(rows: Array | None) -> Judge:
            own = data if rows is None else parts.take(rows)
            return _trained(judge, own, fit, seed, len(data) >= _FEWEST_DESCRIBED)

        def held(fold: int) -> tuple[Judge, Sequences, list[View]]:
            # A single frame has nothing else to be compared with.
            own = learned(np.flatnonzero(folds != fold) if folds.any() else None)
            prepared = own.prepared(parts.take(np.flatnonzero(folds == fold)))[0]
            return own, prepared, own.views(prepared)

        judges, sets, measured = zip(
            *map_threads(held, range(folds.max() + 1), n_jobs), strict=True
        )
        every = [
            each[0]._replace(values=np.vstack([view.values for view in each]))
            for each in zip(*measured, strict=True)
        ]
        owners = np.repeat(range(len(sets)), [len(each.frames) for each in sets])
        draft = cls(
            data,
            groups,
            learned(None),
            FrameScale.learn(every, owners >= 0),
            piece,
            np.zeros(0),
            [],
            {},
        )
        frames, pieces, changes = [], [], []
        for fold, (own, prepared) in enumerate(zip(judges, sets, strict=True)):
            # The scale is held out too, or no view could exceed it by much.
            scale = FrameScale.learn(every, (owners != fold) | (not folds.any()))
            oddness = scores.smoothed(prepared, scale.unsmoothed(measured[fold])).sum(1)
            frames.append(oddness[~np.isnan(prepared.frames).all(axis=1)])
            pieces.append(draft._in_pieces(prepared))
            pieces[-1] = pieces[-1], own.measures(pieces[-1], oddness)
            some = parts.take(np.flatnonzero(folds == fold))
            changes.append(
                replace(draft, judge=own, frame_scale=scale)._changes(some, seed)
            )
        cut, measures = (
            Sequences.joined([p for p, _ in pieces]),
            np.vstack([m for _, m in pieces]),
        )
        slopes = np.median(np.concatenate(changes, axis=1), axis=1) * [
            [not is_aligned],
            [1],
        ]
        draft = replace(draft, slopes=slopes)
        levelled = draft._levelled(cut, measures)
        (origin, unit), *others = (scores.scale_of(x, cut.weights) for x in levelled.T)
        draft = replace(draft, scales=[(origin, unit / _FRAMES_WEIGHT), *others])
        oddness = draft._joined(cut, measures)
        whole = _by_recording(cut.ids, oddness)
        held_out = dict(zip(_digests(data), whole.tolist(), strict=True))
        usual = whole if len(data) >= _MANY else oddness
        return replace(draft, held_out=held_out), np.concatenate(frames), usual

    def oddness(self, prepared: Sequences) -> Array:
        """Return that of each frame and feature, in parts that need little room."""
        judge, results = self.judge, []
        size = max(_CHUNK_VALUES // len(judge.scale) // judge.reach, 8) * judge.reach

        def of(part: Sequences) -> Array:
            return scores.smoothed(part, self.frame_scale.unsmoothed(judge.views(part)))

        for run in prepared.apart(prepared.lengths > size):
            if len(run) > 1:
                results += map(of, run.chunks(size))
                continue
            for start in range(0, len(run.frames), size):
                first = max(start - judge.reach, 0)
                stop = min(start + size + judge.reach, len(run.frames))
                results.append(of(run.piece(first, stop))[start - first :][:size])
        return np.vstack(results)

    def of_frames(self, data: Sequences, *, explains: bool = False) -> Array:
        """Return the oddness of each frame and feature of validated sequences."""
        prepared, rows = self.judge.prepared(data, explains=explains)
        return self.oddness(prepared)[rows]

    def of_recordings(self, data: Sequences) -> Array:
        """Return the oddness of each; one that was trained on has its held-out value."""
        prepared = self.judge.prepared(data)[0]
        cut, oddness = self._in_pieces(prepared), self.oddness(prepared).sum(axis=1)
        result = _by_recording(
            cut.ids, self._joined(cut, self.judge.measures(cut, oddness))
        )
        return np.array(list(map(self.held_out.get, _digests(data), result)))

    def _in_pieces(self, prepared: Sequences) -> Sequences:
        return cut_evenly(prepared, np.maximum(prepared.lengths // self.piece, 1))

    def _changes(self, data: Sequences, seed: int) -> Array:
        """Return the slopes that some held-out pieces show, if cropped and blanked."""
        data = cut_evenly(data, np.maximum(data.lengths // self.piece, 1))
        data = data.take(np.argsort(ranks(data))[even_sample(len(data), _N_VARIED)])
        lengths = np.ceil(_CROP * data.lengths).astype(np.int64)
        cropped = data.gather(
            np.flatnonzero(data.positions < data.per_frame(lengths)), lengths
        )
        is_blank = np.random.default_rng(seed).random(data.frames.shape) < _BLANKED
        if self.judge.density is not None:
            is_blank[:, fitted(self.judge.density).columns.inputs] = False
        measures = []
        for each in data, cropped, data.without(is_blank):
            prepared = self.judge.prepared(each)[0]
            measures.append(
                self.judge.measures(prepared, self.oddness(prepared).sum(1))
            )
        return (measures[1:] - measures[0]) / np.reshape(
            [np.log(_CROP), _BLANKED], (2, 1, 1)
        )

    def _levelled(self, cut: Sequences, measures: Array) -> Array:
        """Take out what a short length and missing entries add to the measures."""
        missing = cut.sum(np.isnan(cut.frames).mean(axis=1)) / cut.lengths
        terms = np.log(np.minimum(cut.lengths / self.piece, 1)), missing
        return np.asarray(measures - np.column_stack(terms) @ self.slopes)

    def _joined(self, cut: Sequences, measures: Array) -> Array:
        return scores.joined(list(self._levelled(cut, measures).T), self.scales)


def cut_evenly(data: Sequences, counts: Array) -> Sequences:
    """Cut each sequence into a number of equal pieces, which keep its id."""
    pieces = data.with_lengths(counts)
    edges = (
        pieces.per_frame(data.lengths) * pieces.positions // pieces.per_frame(counts)
    )
    edges += pieces.per_frame(data.starts)
    lengths = np.diff(edges, append=len(data.frames))
    return from_time_zero(data.gather(np.arange(len(data.frames)), lengths))


def _by_recording(ids: Array, oddness: Array) -> Array:
    """Join the pieces by a soft maximum, which does not grow with their number."""
    order = np.argsort(ids, kind="stable")
    parts = np.split(oddness[order], np.flatnonzero(np.diff(ids[order])) + 1)
    return np.array(
        [x[0] if len(x) == 1 else logsumexp(x, b=1 / len(x)) for x in parts]
    )


def _digests(data: Sequences) -> list[str]:
    rows = np.column_stack([np.nan_to_num(data.frames, nan=np.pi), data.clock])
    return [sha256(x.tobytes()).hexdigest()[:24] for x in data.split(rows)]


def _log_densities(
    density: BaseDensity, data: Sequences, *, by_feature: bool
) -> tuple[Array, Array]:
    """Return that of each frame and, `by_feature`, what each feature adds to it."""
    handle = fitted(density)
    masks = (
        np.eye(data.n_features, dtype=bool)[handle.columns.features]
        if by_feature
        else []
    )
    whole, *rest = (
        np.concatenate(handle.map(handle.model.score_frames, each)).clip(
            -(_FURTHEST**2)
        )
        for each in (data, *map(data.without, masks))
    )
    return whole, whole[:, None] - np.transpose(rest or [whole])


def _first_judge(data: Sequences, fit: Fit | None) -> tuple[Judge, bool, int]:
    """Return what all folds share, whether the sequences are aligned, and a piece."""
    features = data if fit is None else fitted(fit(data)).separate(data)
    summary = summarise_robustly(features)
    # A constant that changes is odd in any units.
    scale = np.where(
        summary.varies, summary.scale, 1e-3 * np.abs(summary.center) + 1e-6
    )
    judge = Judge(
        np.nan_to_num(summary.center), np.nan_to_num(scale, nan=1.0), summary.step
    )
    prepared, n_frames = judge.prepared(features)[0], len(data.frames)
    length, codes = int(np.median(prepared.lengths)), np.zeros(len(data), dtype=int)
    is_short = length <= _LONGEST_WHOLE and len(data) >= _FEWEST_WHOLE
    is_aligned = is_short and alignment(prepared, codes) > max(
        _LEAST_ALIGNMENT, 2 / len(data)
    )
    is_whole = is_aligned or (is_short and len(data) >= _MANY)
    piece = (
        length if is_whole else min(max(n_frames // _N_PIECES, _LEAST_PIECE), length)
    )
    spans = views.N_TAPS * np.array(_BLOCKS)
    n_scales = ((spans <= 1.5 * length) & (_LEAST_SPANS * spans <= n_frames)).sum()
    wander = np.zeros(len(scale)) if is_whole else _wander(prepared)
    memory = Memory(prepared, list(_BLOCKS[: max(n_scales, 1)]), wander)
    return (
        replace(judge, memory=memory if fit is None else None),
        bool(is_aligned),
        piece,
    )


def _wander(data: Sequences) -> Array:
    """Return how far each feature's level strays in a recording; infinity in a trend."""
    if not (rows := np.flatnonzero(data.lengths >= _N_FOLDS**2)).size:
        return np.zeros(data.n_features)
    data = interpolated(data.take(rows))
    fifths = cut_evenly(data, np.full(len(data), _N_FOLDS))
    parts = fifths.split(np.nan_to_num(fifths.frames))
    levels, spreads = (
        np.reshape([measure(x, axis=0) for x in parts], (len(data), _N_FOLDS, -1))
        for measure in (np.median, np.std)
    )
    rise = np.abs(levels[:, -1] - levels[:, 0]) / (spreads.mean(axis=1) + 1e-9)
    is_steady = np.abs(np.sign(np.diff(levels, axis=1)).sum(axis=1)) == _N_FOLDS - 1
    has_trend = (rise > np.where(is_steady, _TREND[1], _TREND[0])).mean(axis=0) >= 0.5
    return np.where(has_trend, np.inf, levels.std(axis=1).mean(axis=0))


def _held_out(data: Sequences, groups: Array | None) -> tuple[Sequences, Array]:
    """Return what is held out, and its folds: groups, recordings, or else stretches."""
    if groups is not None and len(np.unique(groups)) > 1:
        return data, np.unique(groups, return_inverse=True)[1] % _N_FOLDS
    if (blocks := ranks(data)).max() + 1 >= _FEWEST_WHOLE:
        return data, blocks % _N_FOLDS
    counts = np.minimum(data.lengths, _N_FOLDS)
    return cut_evenly(data, counts), data.with_lengths(counts).positions


def _trained(
    judge: Judge, data: Sequences, fit: Fit | None, seed: int, describes: bool
) -> Judge:
    """Return the judge that has learned from some validated sequences."""
    if fit is not None:
        density = fit(data)
        sample = data.at_most(4096)
        whole, parts = _log_densities(density, sample, by_feature=True)
        is_seen = ~np.isnan(fitted(density).separate(sample).frames)
        costs = -(parts * is_seen).sum(axis=0) / is_seen.sum(axis=0).clip(1)
        costs += (-whole - is_seen @ costs).sum() / is_seen.sum().clip(1)
        return replace(judge, density=density, costs=costs)
    assert judge.memory is not None
    prepared = judge.prepared(data)[0]
    prepared = prepared.take(np.argsort(ranks(prepared), kind="stable"))
    patches = PatchScores.learn(interpolated(prepared), seed) if describes else None
    return replace(judge, memory=replace(judge.memory, data=prepared), patches=patches)
