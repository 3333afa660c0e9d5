"""What a detector learns, and how it calibrates that on held-out data.

A `Judge` measures new data against some training data. The `Detector` fits one without
each fold, to learn what its measures are on normal data that it has not seen.

*Oddness* is the negative of a score. Here, sequences are *prepared*: standardised, with
blank frames in the gaps between their times, and with a density's surprise as inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics.pairwise import euclidean_distances

from skdiffusion._core import anomalies
from skdiffusion._core.anomalies import BLANKED, FrameScale, Memory, View
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import from_time_zero, measured_part, openings
from skdiffusion._core.features.profiles import content_ranks, even_sample, ranks
from skdiffusion._core.features.trajectories import alignment, cut_evenly, interpolated
from skdiffusion._core.fisher.patches import PatchScores
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps, summarise_robustly, weighted_quantile
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._densities.base.fitted import Handle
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
_SOFTNESS = 0.5  # of the maximum over its pieces
_FENCE = 20.0  # times the rise from the median to the upper quartile
_MOST_EVENTS = 0.22  # of the frames; one of five stretches may be odd throughout
_MANY = 20  # recordings; fewer long ones are judged in pieces
_N_PIECES, _LEAST_PIECE = 50, 32
_LONGEST_WHOLE = 2000  # frames
_LEAST_ALIGNMENT = 0.2
_TREND = 2.0, 0.3  # deviations from the first fifth to the last: any, and a steady rise
_LONGEST_GAP = 32  # steps; a longer one counts as no more
_FURTHEST = 1e4  # deviations
_CHUNK_VALUES = 1 << 17
_N_VARIED, _VARIED_FRAMES = 8, 1024  # of a fold, which are cropped and blanked
_CROP = 0.25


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
        own = anomalies.reach(self.memory.blocks if self.memory else [])
        return -(-own // self.hop) * self.hop

    @cached_property
    def handle(self) -> Handle:
        """The core of the density, which a live stream needs for every frame."""
        assert self.density is not None
        return fitted(self.density)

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
            data = self.handle.separate(data)
            inputs = self.surprise(whole, data.frames)
            if explains:
                shares = np.nan_to_num(-parts - self.costs).clip(0, _FURTHEST) ** 2
                inputs = np.hstack([inputs, shares])
        slots = self.slots(self.step * gaps(data, self.step))
        result, rows = data.with_lengths(data.sum(slots)), slots.cumsum() - 1
        frames = np.full((len(result.frames), len(self.scale)), np.nan)
        frames[rows] = self.standardised(data.frames)
        return replace(result, frames=frames, inputs=inputs), rows

    def views(self, data: Sequences, rows: slice = slice(None)) -> list[View]:
        """Measure each frame and feature, or some `rows` of a single sequence."""
        if self.memory is not None:
            return self.memory.views(data, rows)
        data = data if rows.stop is None else data.piece(rows.start, rows.stop)
        assert data.inputs is not None
        return anomalies.of_surprise(data, *np.hsplit(data.inputs, [1]))

    def measures(self, data: Sequences, oddness: Array) -> Array:
        """Return a row of measures for each sequence, given its frames' oddness."""
        lengths = data.lengths[:, None]
        columns = [np.log(data.sum(oddness[:, None] ** 2) / lengths + 1e-4) / 2]
        if data.inputs is not None:
            columns.append(data.sum(np.nan_to_num(data.inputs[:, :1])) / lengths)
        if self.patches is not None:
            columns.append(np.vstack(list(data.map(self._distances))))
        return np.hstack(columns)

    def _distances(self, data: Sequences) -> Array:
        """Return the log distance to the nearest training sequence's Fisher scores."""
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
        # So that judges compare, a usual distance between neighbours is one.
        distances = euclidean_distances(roots / units)
        nearest = np.where(distances > 1e-3, distances, np.inf).min(axis=1)
        units *= np.nan_to_num(np.median(nearest), posinf=1.0)
        return roots / units, units


class _Fold(NamedTuple):
    """Some sequences, and what a judge that has not seen them makes of their frames."""

    judge: Judge
    data: Sequences
    prepared: Sequences
    views: list[View]
    views_in_gaps: list[View]
    is_usual: Array

    @classmethod
    def of(cls, judge: Judge, data: Sequences, seed: int) -> Self:
        prepared = judge.prepared(data)[0]
        holed = judge.prepared(_blanked(judge, data.at_most(_VARIED_FRAMES), seed))[0]
        both = judge.views(prepared), judge.views(holed)
        is_seen = np.asarray(~np.isnan(prepared.frames).all(axis=1))
        return cls(judge, data, prepared, *both, is_seen)

    def without(self, events: Array) -> Self:
        return self._replace(is_usual=self.is_usual & ~events)

    @property
    def usual_views(self) -> list[View]:
        return [view._replace(values=view.values[self.is_usual]) for view in self.views]


def _held_out_oddness(
    folds: list[_Fold], scale: Callable[[Array], FrameScale]
) -> tuple[list[FrameScale], list[Array]]:
    """Score each fold on the others' scale; on its own, no view could go far beyond."""
    scales, oddness = [], []
    for fold in folds:
        others = [each.usual_views for each in folds if each is not fold]
        scales.append(scale(anomalies.usual_values(others or [fold.views])))
        oddness.append(scales[-1].oddness(fold.prepared, fold.views).sum(axis=1))
    return scales, oddness


def _events(folds: list[_Fold], oddness: list[Array]) -> list[Array]:
    """Mark the stretches that rise far above all usual oddness, if they are few."""
    median, high = np.quantile(np.concatenate(oddness), [0.5, 0.75])
    events, fence = [], median + _FENCE * (high - median)
    for fold, odd in zip(folds, oddness, strict=True):
        runs = np.cumsum((odd <= high) | (fold.prepared.positions == 0))
        events.append((odd > high) & np.isin(runs, runs[odd > fence]))
    is_few = np.concatenate(events).mean() <= _MOST_EVENTS
    return [each & is_few for each in events]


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
        How each measure changes with the log of a short length, and with gaps.
    scales : list of (float, float)
        Of each measure.
    excess : float
        By how much the soft maximum of many normal pieces exceeds their median.
    held_out : dict
        The held-out oddness of each training sequence, by its digest.
    """

    data: Sequences
    groups: Array | None
    judge: Judge
    frame_scale: FrameScale
    piece: int
    slopes: Array = field(default_factory=partial(np.zeros, 0))
    scales: list[tuple[float, float]] = field(default_factory=list)
    excess: float = 0.0
    held_out: dict[str, float] = field(default_factory=dict)

    @classmethod
    def learn(
        cls,
        data: Sequences,
        features: Sequences,
        groups: Array | None,
        fit: Fit | None,
        seed: int,
        n_jobs: int | None,
    ) -> tuple[Self, Array, Array]:
        """Also return the held-out oddness of frames, and of recordings or pieces.

        The `features` are the columns of the data that are judged.
        """
        judge, is_aligned, piece = _first_judge(features, fit)
        parts, folds = _held_out(data, groups)
        train = partial(_trained, judge, fit, seed, len(data) >= _FEWEST_DESCRIBED)

        def hold_out(fold: int) -> _Fold:
            # A single frame has nothing but itself to be compared with.
            rest = parts.take(np.flatnonzero((folds != fold) | (not folds.any())))
            return _Fold.of(
                train(rest), parts.take(np.flatnonzero(folds == fold)), seed
            )

        held = list(map_threads(hold_out, range(folds.max() + 1), n_jobs))
        in_gaps = anomalies.usual_values([fold.views_in_gaps for fold in held])
        frames = np.vstack([fold.prepared.frames for fold in held])
        scale = partial(
            FrameScale, in_gaps=in_gaps, missing=np.isnan(frames).mean(axis=0)
        )
        # The anomalies in the training data must set neither a scale nor a threshold.
        events = _events(held, _held_out_oddness(held, scale)[1])
        held = list(map(_Fold.without, held, events))
        scales, oddness = _held_out_oddness(held, scale)
        usual = anomalies.usual_values([fold.usual_views for fold in held])
        draft = cls(data, groups, train(data), scale(usual), piece)
        normal, cuts, measures, changes = [], [], [], []
        for fold, own, odd in zip(held, scales, oddness, strict=True):
            normal.append(odd[fold.is_usual])
            cuts.append(draft.in_pieces(fold.prepared))
            measures.append(fold.judge.measures(cuts[-1], odd))
            changed = replace(draft, judge=fold.judge, frame_scale=own)
            changes.append(changed.changes(fold.data, seed))
        slopes = np.median(np.concatenate(changes, axis=1), axis=1)
        slopes[0] *= not is_aligned  # a word that is cut short is odd
        draft, cut = replace(draft, slopes=slopes), Sequences.joined(cuts)
        result, usual = draft.calibrated(cut, np.vstack(measures))
        return result, np.concatenate(normal), usual

    def calibrated(self, cut: Sequences, measures: Array) -> tuple[Self, Array]:
        """Learn the scale of held-out pieces; also return what sets the threshold."""
        levelled = self._levelled(cut, measures).T
        (origin, unit), *others = (anomalies.scale_of(x, cut.weights) for x in levelled)
        unit /= _FRAMES_WEIGHT if others else 1.0
        draft = replace(self, scales=[(origin, unit), *others])
        oddness = draft.joined(cut, measures)
        usual = np.minimum(oddness, np.quantile(oddness, 0.98))
        draft = replace(draft, excess=_soft_maximum(usual) - float(np.median(usual)))
        whole = draft.by_recording(cut.ids, oddness)
        held_out = dict(zip(_digests(self.data), whole.tolist(), strict=True))
        usual = whole if len(whole) >= _MANY else oddness
        return replace(draft, held_out=held_out), usual

    def oddness(self, prepared: Sequences) -> Array:
        """Return that of each frame and feature, in parts that need little room."""
        results, size = [], self._part_size
        for run in prepared.apart(prepared.lengths > size):
            if len(run) == 1:
                results.append(self.of_stretch(run, 0, len(run.frames)))
                continue
            for part in run.chunks(size):
                results.append(self.frame_scale.oddness(part, self.judge.views(part)))
        return np.vstack(results)

    def of_stretch(self, run: Sequences, start: int, stop: int) -> Array:
        """Return the oddness of the rows from `start` to `stop` of one sequence."""
        judge, n_rows, results = self.judge, len(run.frames), []
        margin = min(anomalies.MARGIN, judge.reach)
        for first in range(start, stop, self._part_size):
            last = min(first + self._part_size, stop)
            # Only these rows are measured; the patches that cover them reach further.
            low, high = max(first - margin, 0), min(last + margin, n_rows)
            origin = max(first - judge.reach, 0) // judge.hop * judge.hop
            whole = run.piece(origin, min(last + judge.reach, n_rows))
            views = judge.views(whole, slice(low - origin, high - origin))
            oddness = self.frame_scale.oddness(run.piece(low, high), views)
            results.append(oddness[first - low : last - low])
        return np.vstack(results)

    @property
    def _part_size(self) -> int:
        reach = self.judge.reach
        return max(_CHUNK_VALUES // len(self.judge.scale) // reach, 8) * reach

    def of_frames(self, data: Sequences, *, explains: bool = False) -> Array:
        """Return the oddness of each frame and feature of validated sequences."""
        prepared, rows = self.judge.prepared(data, explains=explains)
        oddness = self.oddness(prepared)[rows]
        if not explains or self.judge.density is None:
            return oddness
        # Each feature's scale follows its own gaps, so the shares move the total.
        totals = self.of_frames(data).sum(axis=1, keepdims=True)
        return np.asarray(totals * normalise(oddness + 1e-300))

    def of_recordings(self, data: Sequences) -> Array:
        """Return the oddness of each; the held-out one, if it was trained on."""
        data = from_time_zero(measured_part(data))
        prepared = self.judge.prepared(data)[0]
        cut, oddness = self.in_pieces(prepared), self.oddness(prepared).sum(axis=1)
        result = self.by_recording(
            cut.ids, self.joined(cut, self.judge.measures(cut, oddness))
        )
        return np.array(list(map(self.held_out.get, _digests(data), result)))

    def by_recording(self, ids: Array, oddness: Array) -> Array:
        """Join the pieces by a soft maximum, which does not grow with their number."""
        order = np.argsort(ids, kind="stable")
        parts = np.split(oddness[order], np.flatnonzero(np.diff(ids[order])) + 1)
        counts = np.array(list(map(len, parts)))
        soft = [x[0] if len(x) == 1 else _soft_maximum(x) for x in parts]
        return np.asarray(soft - self.excess * (1 - 1 / counts))

    def in_pieces(self, data: Sequences) -> Sequences:
        """Cut each sequence that is twice as long as a `piece`, or more."""
        return cut_evenly(data, np.maximum(data.lengths // self.piece, 1))

    def changes(self, data: Sequences, seed: int) -> Array:
        """Return the slopes that some held-out pieces show, if cropped and blanked."""
        data = self.in_pieces(data)
        data = data.take(even_sample(len(data), _N_VARIED))
        cropped = openings(data, np.ceil(_CROP * data.lengths).astype(np.int64))
        measures = []
        for each in data, cropped, _blanked(self.judge, data, seed):
            prepared = self.judge.prepared(each)[0]
            measures.append(
                self.judge.measures(prepared, self.oddness(prepared).sum(1))
            )
        return (measures[1:] - measures[0]) / np.reshape(
            [np.log(_CROP), BLANKED], (2, 1, 1)
        )

    def _levelled(self, cut: Sequences, measures: Array) -> Array:
        """Take out what a short length and missing entries add to the measures."""
        missing = cut.sum(np.isnan(cut.frames).mean(axis=1)) / cut.lengths
        terms = np.log(np.minimum(cut.lengths / self.piece, 1)), missing
        return np.asarray(measures - np.column_stack(terms) @ self.slopes)

    def joined(self, cut: Sequences, measures: Array) -> Array:
        """Return the oddness of some pieces, from their measures."""
        frames, *others = self._levelled(cut, measures).T
        # The other measures guess at missing entries, so they fade as those grow.
        missing = cut.sum(1.0 * np.isnan(cut.frames)) / cut.lengths[:, None]
        trust = 1 - (missing - self.frame_scale.missing).max(axis=1).clip(0) ** 2
        origins = (origin for origin, _ in self.scales[1:])
        others = [m + trust * (x - m) for x, m in zip(others, origins, strict=True)]
        return anomalies.joined([frames, *others], self.scales)


def _blanked(judge: Judge, data: Sequences, seed: int) -> Sequences:
    is_blank = np.random.default_rng(seed).random(data.frames.shape) < BLANKED
    if judge.density is not None:
        is_blank[:, judge.handle.columns.inputs] = False
    return data.without(is_blank)


def _soft_maximum(values: Array) -> float:
    return float(_SOFTNESS * logsumexp(values / _SOFTNESS, b=1 / len(values)))


def _digests(data: Sequences) -> list[str]:
    rows = np.column_stack([np.nan_to_num(data.frames, nan=np.pi), data.clock])
    return [sha256(x.tobytes()).hexdigest()[:24] for x in data.split(rows)]


def _log_densities(
    density: BaseDensity, data: Sequences, *, by_feature: bool
) -> tuple[Array, Array]:
    """Return that of each frame and, `by_feature`, what each feature adds to it."""
    handle = fitted(density)
    masks = np.eye(data.n_features, dtype=bool)[handle.columns.features * by_feature]
    whole, *rest = (
        np.concatenate(handle.map(handle.model.score_frames, each)).clip(
            -(_FURTHEST**2)
        )
        for each in (data, *map(data.without, masks))
    )
    return whole, whole[:, None] - np.transpose(rest or [whole])


def _first_judge(data: Sequences, fit: Fit | None) -> tuple[Judge, bool, int]:
    """Return what all folds share, whether the sequences are aligned, and a piece."""
    summary = summarise_robustly(data)
    # A constant that changes is odd in any units.
    scale = np.where(
        summary.varies, summary.scale, 1e-3 * np.abs(summary.center) + 1e-6
    )
    judge = Judge(summary.center, scale, summary.step)
    prepared, n_frames = judge.prepared(data)[0], len(data.frames)
    # That of the recording which the median frame is in.
    length = int(weighted_quantile(prepared.lengths, prepared.lengths))
    codes = np.zeros(len(data), dtype=int)
    is_short = length <= _LONGEST_WHOLE and len(data) >= _FEWEST_WHOLE
    least = max(_LEAST_ALIGNMENT, 2 / len(data))
    is_aligned = bool(is_short and alignment(prepared, codes) > least)
    is_whole = is_aligned or (is_short and len(data) >= _MANY)
    piece = min(max(n_frames // _N_PIECES, _LEAST_PIECE), length)
    piece = length if is_whole else piece
    spans = anomalies.N_TAPS * np.array(_BLOCKS)
    n_scales = ((spans <= 1.5 * length) & (_LEAST_SPANS * spans <= n_frames)).sum()
    wander = np.zeros(len(scale)) if is_whole else _wander(prepared)
    memory = Memory(prepared, list(_BLOCKS[: max(n_scales, 1)]), wander)
    return replace(judge, memory=memory if fit is None else None), is_aligned, piece


def _wander(data: Sequences) -> Array:
    """Return how far each feature's level strays in a recording; inf in a trend."""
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
    blocks = content_ranks(data)
    order = np.argsort(blocks, kind="stable")
    data, blocks = data.take(order), blocks[order]
    if groups is not None and len(np.unique(groups)) > 1:
        return data, np.unique(groups[order], return_inverse=True)[1] % _N_FOLDS
    if blocks.max() + 1 >= _FEWEST_WHOLE:
        return data, blocks % _N_FOLDS
    counts = np.minimum(data.lengths, _N_FOLDS)
    return cut_evenly(data, counts), data.with_lengths(counts).positions


def _trained(
    judge: Judge, fit: Fit | None, seed: int, describes: bool, data: Sequences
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
