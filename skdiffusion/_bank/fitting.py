"""Fitting a bank: afresh, on more data, and on new classes.

Each function returns a new `FittedBank` or raises, so a failure changes nothing.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning

from skdiffusion._bank.calibration import SHARES, LogLinearPool, Novelty, Pacing
from skdiffusion._bank.decoding import learn_words
from skdiffusion._bank.fitted import (
    MEMBERS,
    FittedBank,
    require_reachable,
    traits_of_member,
)
from skdiffusion._bank.recipe import (
    Arguments,
    Choices,
    class_priors,
    resolve,
    sized_member,
)
from skdiffusion._bank.views.base import (
    Batch,
    Learned,
    TrainingSet,
    blocks_of,
    with_new_classes,
)
from skdiffusion._bank.views.members import HeldOut, Members, Plan, describe
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.features.profiles import content_ranks
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import (
    BaseDensity,
    check,
    widened,
    widened_summary,
)
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._input import bags
from skdiffusion._input.arguments import draw_seed
from skdiffusion._input.columns import Traits
from skdiffusion._input.containers import unwrapped
from skdiffusion._input.faults import learn_cleaning, warn_of_faults
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import as_counts, check_groups, check_labels, weighted
from skdiffusion._training import workers
from skdiffusion._training.progress import stage
from skdiffusion.preprocessing._trajectory import (
    TrajectoryFeatures,
    fit_front_end,
    front_end_of,
    with_cleaning,
)

_KINDS = dict.fromkeys("OU", "text") | dict.fromkeys("iuf", "numbers") | {"b": "bools"}
_MEMBERS_WEIGHT = 0.25  # beside other views, which see much of the same
_SHARES_WEIGHT = 0.5  # a ridge's evidence has the shares in it, and the members' not
_CLOCK_COST = 10.0  # it filters each frame at up to 32 points
_CERTAIN = 20.0  # log odds; no view is believed beyond them


def start(
    args: Arguments,
    choices: Choices,
    X: SequencesLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    *,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> FittedBank:
    """Fit afresh."""
    density = args.estimator
    traits = Traits.of_time(args.dt) if density is None else traits_of_member(density)
    require_reachable(density, X)
    schema, data = DataSchema.learn(
        args, X, traits, y=y, sample_weight=sample_weight, takes_bag=True
    )
    batch = Batch(X, data, args.n_jobs, args.verbose)
    training, classes = _labelled(batch, y, sample_weight, classes)
    if groups is not None:
        groups = check_groups(groups, data)[training.data.ids]
    training, totals, units = _counted(
        training, np.zeros(len(classes)), density is None
    )
    priors = class_priors(args, classes, totals)
    with stage(args.verbose, "preparation"):
        front_end, training = _prepared(args, choices, schema, training)
        described = describe(front_end, training)
        template, shared = _template(args, schema, front_end, described.data)

    def blank() -> Members:
        plan = Plan.measure(template, shared, described.data, described.codes)
        return Members(front_end, [None] * len(classes), plan, choices.sharpness)

    bank_of = partial(
        FittedBank, schema, classes, priors, totals, units, cleaning=training.cleaning
    )
    if choices.sources or choices.learns_sharpness:
        # Without a seed the recipe has that of its member, so a fit repeats itself.
        seed = draw_seed(getattr(template, "random_state", args.random_state))
        blocks = blocks_of(training.without_clocks, training.codes, groups)
        training = replace(training, blocks=blocks, seed=seed)
        # The members hold the interpreter's lock for much of their time, and the other
        # views for little of theirs. Those need not wait for the members' plan.
        outcome, learned = workers.both(
            lambda: _fit_members(blank(), choices, training, described.data),
            lambda: _fit_views(choices, training),
            training.n_jobs,
        )
        members, evidence, held_out = outcome
        bank = _calibrated(
            bank_of(members),
            choices,
            training,
            described.data,
            learned,
            evidence,
            held_out,
        )
    else:
        members = blank().trained(described)
        if choices.discriminative:
            members = members.discriminated(described, log(priors))
        bank = bank_of(members)
    _warn_if_exhausted(bank, stacklevel=4)
    return bank


def go_on(
    bank: FittedBank,
    args: Arguments,
    X: SequencesLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    past_weight: float,
) -> FittedBank:
    """Learn from one more batch of known classes."""
    bank = _with_new_symbols(bank, X, sample_weight)
    batch = bank.read(X, args.n_jobs, args.verbose)
    training, _ = _labelled(batch, y, sample_weight, bank.classes)
    bank = _update(bank, args, training, past_weight)
    if args.sharpness == "auto" and bank.has_learned_sharpness:
        return bank
    members = replace(bank.members, sharpness=resolve(args).sharpness)
    return replace(bank, members=members)


def add_classes(
    bank: FittedBank,
    args: Arguments,
    X: SequencesLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
) -> FittedBank:
    """Learn from a batch of new classes, and sort them in."""
    bank = _with_new_symbols(bank, X, sample_weight)
    batch = bank.read(X, args.n_jobs, args.verbose)
    training, new = _labelled(batch, y, sample_weight, None)
    classes = _all_labels(bank.classes, new)
    if np.asarray(args.priors).shape == bank.classes.shape:
        raise ValueError(
            "priors has no entries for the new classes. First give it one for "
            f"each of {classes.tolist()}, by set_params(priors=...)."
        )
    if bank.members.front_end is None and (handles := bank.members.handles):
        first = handles[0]
        first.state.require_same_scale(first.columns, first.separate(training.data))
    is_known = np.isin(classes, bank.classes)
    bank = replace(
        bank,
        classes=classes,
        totals=with_new_classes(bank.totals, is_known),
        units=with_new_classes(bank.units, is_known),
        members=bank.members.widened(is_known),
        views={name: view.widened(is_known) for name, view in bank.views.items()},
    )
    codes = np.flatnonzero(~is_known)[training.codes]
    return _update(
        bank, args, replace(training, codes=codes, n_classes=len(classes)), 1.0
    )


def _labelled(
    batch: Batch,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    classes: ArrayLike | None,
) -> tuple[TrainingSet, Array]:
    """Weigh and label a batch, one block a sequence; also return the classes."""
    labels, data = check_labels(y, batch.data), weighted(batch.data, sample_weight)
    labels = labels[data.ids]
    classes = np.unique(labels if classes is None else unwrapped(classes))
    if (unknown := ~np.isin(labels, classes)).any():
        raise ValueError(f"y holds {labels[unknown][0]!r}, which is not in classes.")
    training = TrainingSet(
        **vars(replace(batch, data=data)),
        codes=np.searchsorted(classes, labels),
        n_classes=len(classes),
        blocks=np.arange(len(data)),
        is_weighted=sample_weight is not None,
    )
    return training, classes


def _counted(
    training: TrainingSet, units: Array, is_recipe: bool
) -> tuple[TrainingSet, Array, Array]:
    """Turn the weights into counts; also return the classes' totals and their units.

    The total weight of a class says how likely it is, and not how much is known of it:
    two sequences of weight ten are still two. So the models see each class's weights in
    a unit of its own, in which they count sequences. Positive `units` stay.

    To the recipe, a copy of a recording is nothing new either. A density of the user's
    choice may be of symbols, which do recur, so there whole numbers count.
    """
    codes, weights = training.codes, training.data.weights
    sizes = totals = np.bincount(codes, weights, len(units))
    if is_recipe:
        distinct = np.unique([codes, content_ranks(training.data)], axis=1)
        sizes = np.bincount(distinct[0], minlength=len(units))
    elif (weights % 1).any():
        sizes = np.bincount(codes, minlength=len(units))
    units = np.where(units > 0, units, totals / np.maximum(sizes, 1))
    data = replace(training.data, weights=as_counts(weights, units[codes]))
    return replace(training, data=data), totals, units


def _prepared(
    args: Arguments, choices: Choices, schema: DataSchema, training: TrainingSet
) -> tuple[TrajectoryFeatures | None, TrainingSet]:
    """Learn the cleaning and the front end, if any, and clean the sequences."""
    if not choices.sources:
        return None, training
    sample, front_end = training.sampled()[0], None
    cleaning, cleaned = learn_cleaning(schema, sample.data, sample.codes)
    if args.estimator is None:
        front_end = TrajectoryFeatures(dt=args.dt, causal=True)
        fit_front_end(front_end, schema, cleaning, cleaned, sample.codes)
    if sample.data is not training.data:
        cleaned = bags.clean(cleaning, training.data)
    return front_end, replace(training, cleaning_result=cleaned, cleaning=cleaning)


def _template(
    args: Arguments,
    schema: DataSchema,
    front_end: TrajectoryFeatures | None,
    described: Sequences,
) -> tuple[BaseEstimator, DataSchema]:
    """Return the density that each member starts as, and its schema."""
    if front_end is None:
        template = clone(args.estimator, safe=False)
    else:
        template = sized_member(described, front_end, args.n_states)
        check(template)
        schema = DataSchema("", described.n_features, None, [], schema.is_table)
    if args.alpha is not None:
        template.alpha = args.alpha
    if hasattr(template, "random_state"):
        seed = template.random_state if args.random_state is None else args.random_state
        template.random_state = draw_seed(seed)
    return template, replace(schema, owner=type(template).__name__)


def _calibrated(
    bank: FittedBank,
    choices: Choices,
    training: TrainingSet,
    described: Sequences,
    learned: dict[str, Learned],
    evidence: Array,
    held_out: HeldOut | None,
) -> FittedBank:
    """Add the other views, and weigh all by their out-of-fold evidence."""
    members = bank.members
    defaults = {name: choices.sources[name].weight for name in learned}
    if learned:
        defaults[SHARES] = _SHARES_WEIGHT
    if choices.learns_sharpness:
        defaults[MEMBERS] = _MEMBERS_WEIGHT if learned else 1.0
    scores = {MEMBERS: evidence} | {name: x.out_of_fold for name, x in learned.items()}
    labels = training.codes, training.data.weights, training.shares
    pool = LogLinearPool(defaults).fitted(scores, *labels)

    pacing = Pacing.of_length(np.average(training.data.lengths, weights=labels[1]))

    known = _log_ratios(pool, scores, training.shares)
    for name, residual in _fit_views(choices, replace(training, known=known)).items():
        learned[name], scores[name] = residual, residual.out_of_fold
        if residual.out_of_fold.any():
            defaults[name] = choices.sources[name].weight
            pool = LogLinearPool(defaults).fitted(scores, *labels)

    # Views that lack a block give weaker evidence than the final ones will.
    caution = 1 - 1 / max(int(training.blocks.max()) + 1, 2)
    weights = {name: caution * weight for name, weight in pool.weights.items()}
    # The members' weight goes into their sharpness, where users can see it.
    sharpness = members.sharpness and members.sharpness * weights.pop(MEMBERS, 1.0)
    per_unit = evidence / (members.sharpness or members.plan.units(described)[:, None])
    bank = replace(
        bank,
        members=replace(members, sharpness=sharpness),
        views={name: each.view for name, each in learned.items()},
        calibrator=LogLinearPool(weights),
        novelty=Novelty.learn(per_unit, scores.get("fisher"), described.weights),
        pacing=pacing,
        has_learned_sharpness=choices.learns_sharpness,
    )
    if held_out is None:
        return bank
    beginnings = members.beginnings(replace(training, data=described), held_out)
    words = learn_words(bank, training, described, held_out)
    pacing = pacing.calibrated(beginnings, *labels)
    return replace(bank, views=bank.views | words, pacing=pacing)


def _fit_members(
    blank: Members, choices: Choices, training: TrainingSet, data: Sequences
) -> tuple[Members, Array, HeldOut | None]:
    """Return the members, their out-of-fold evidence and, in the recipe, its source."""
    if is_recipe := blank.front_end is not None:
        cost = 1.0 if isinstance(blank.plan.template, HMMDensity) else _CLOCK_COST
        n_jobs = workers.worthwhile(training.n_jobs, data, training.n_classes, cost)
        training = replace(training, n_jobs=n_jobs)
    described = replace(training, data=data)
    members, held_out = blank.trained(described), None
    if is_recipe:
        scores, held_out = members.cross_fitted(described)
    else:
        scores = members.refitted(described, discriminative=choices.discriminative)
    if choices.discriminative:
        members = members.discriminated(described, log(training.shares))
    return members, members.tempered(scores, data), held_out


def _fit_views(choices: Choices, training: TrainingSet) -> dict[str, Learned]:
    """Fit the residual views if the others' evidence is known, or else those."""
    views = {}
    for name, source in choices.sources.items():
        if source.is_residual == (training.known is not None):
            with stage(training.verbose, f"{name} view"):
                if learned := source.learn(training):
                    views[name] = learned
    return views


def _log_ratios(pool: LogLinearPool, scores: dict[str, Array], shares: Array) -> Array:
    """Return the log-likelihood ratios of some views together, which are finite."""
    # NaN marks a sequence that a view did not judge.
    evidence = {name: np.where(np.isnan(x), 0.0, x) for name, x in scores.items()}
    logits = np.nan_to_num(pool.logits(evidence, np.ones(len(shares)), shares))
    return np.maximum(logits - logits.max(axis=1, keepdims=True), -_CERTAIN)


def _update(
    bank: FittedBank, args: Arguments, training: TrainingSet, past_weight: float
) -> FittedBank:
    """Teach every view more; raise if a column that was constant in `fit` varies."""
    front_end = bank.members.front_end
    training, totals, units = _counted(training, bank.units, front_end is not None)
    totals = past_weight * bank.totals + totals
    priors = class_priors(args, bank.classes, totals)
    bank = replace(bank, priors=priors, totals=totals, units=units)
    if front_end is not None:
        moved = np.any(
            training.data.map_parts(front_end_of(front_end).has_moved), axis=0
        )
        bank.schema.require_constant(moved, range(len(moved)))
    if bank.cleaning is not None:
        bank = _with_wider_limits(bank, bank.cleaning, training)
        training = bank.cleaned(training)
        warn_of_faults(bank.schema, training.cleaned.faults, training.data.ids)
    members, views = bank.members.updated(training, past_weight), {}
    for name, view in bank.views.items():
        with stage(training.verbose, f"{name} view"):
            views[name] = view.updated(training, past_weight)
    bank = replace(bank, members=members, views=views)
    _warn_if_exhausted(bank, stacklevel=5)
    return bank


def _with_wider_limits(
    bank: FittedBank, cleaning: Cleaning, training: TrainingSet
) -> FittedBank:
    """Let the cleaning accept more training data: of new classes, then of the known."""
    is_new = np.array([density is None for density in bank.members.densities])
    for are_new in True, False:
        if (rows := np.flatnonzero(is_new[training.codes] == are_new)).size:
            sample, _ = training.take(rows).sampled()
            cleaning = cleaning.allowing(sample.data, sample.codes, are_new=are_new)
    front_end = bank.members.front_end
    front_end = front_end and with_cleaning(front_end, cleaning)
    members = replace(bank.members, front_end=front_end)
    return replace(bank, members=members, cleaning=cleaning)


def _with_new_symbols(
    bank: FittedBank, X: SequencesLike, sample_weight: ArrayLike | None
) -> FittedBank:
    """Add the symbols of more training data to the alphabets of all members."""
    wider = bank.schema.widened(X, sample_weight)
    if wider is bank.schema:
        return bank
    members, plan = bank.members, bank.members.plan
    if bank.views or plan.displacements:
        warnings.warn(
            "X has new symbols, which count as unseen: with fisher or discriminative, "
            "a bank keeps its first alphabet. Fit afresh to tell them apart.",
            UserWarning,
            stacklevel=4,
        )
        return bank
    assert plan.schema is not None and plan.summary is not None
    shared = replace(plan.schema, alphabets=wider.alphabets)
    summary = widened_summary(plan.template, shared, plan.summary)
    densities = [
        widened(each, shared) if isinstance(each, BaseDensity) else each
        for each in members.densities
    ]
    plan = replace(plan, schema=shared, summary=summary)
    members = replace(members, densities=densities, plan=plan)
    return replace(bank, schema=wider, members=members)


def _all_labels(known: Array, new: Array) -> Array:
    """Return all labels, sorted; refuse new ones that do not go with those known."""
    old_kind, new_kind = (_KINDS.get(x.dtype.kind, str(x.dtype)) for x in (known, new))
    if old_kind != new_kind:
        raise ValueError(
            f"The labels in y are {new_kind}, but those in classes_ are {old_kind}."
        )
    if repeated := np.intersect1d(known, new).tolist():
        raise ValueError(
            f"The classes {repeated} are already known. add_classes takes only new "
            "ones; partial_fit learns more about the others."
        )
    if known.dtype.kind in "iu" and np.result_type(known, new).kind == "f":
        known, new = known.astype(int), new.astype(int)  # labels are whole numbers
    return np.union1d(known, new)


def _warn_if_exhausted(bank: FittedBank, stacklevel: int) -> None:
    if labels := bank.classes[bank.members.exhausted].tolist():
        advice = " Raise max_iter or tol." * (bank.members.front_end is None)
        warnings.warn(
            f"The densities of the classes {labels} did not converge.{advice}",
            ConvergenceWarning,
            stacklevel=stacklevel,
        )
