"""The best cut of a recording into words, from a list of all cuts and all paths."""

from itertools import combinations, pairwise

from oracles.paths import enumerated


def best_cut(words, log_entries, log_densities):
    """Return the best score, and its words as (key, start, stop).

    Each argument is a dict by word; `words` has (start, transitions, exits).
    """
    n_frames = len(next(iter(log_densities.values())))
    pieces = {
        (start, stop): max(
            (
                log_entries[key]
                + enumerated(*word, log_densities[key][start:stop]).best_score,
                (key, start, stop),
            )
            for key, word in words.items()
        )
        for start, stop in combinations(range(n_frames + 1), 2)
    }
    cuts = [
        [pieces[span] for span in pairwise([0, *edges, n_frames])]
        for n_edges in range(n_frames)
        for edges in combinations(range(1, n_frames), n_edges)
    ]
    return max((sum(s for s, _ in cut), [word for _, word in cut]) for cut in cuts)


def best_cover(starts, stops, gains):
    """Return the subset of segments that tiles them all with the greatest gain."""
    tilings = [
        rows
        for size in range(1, len(gains) + 1)
        for rows in combinations(range(len(gains)), size)
        if sorted(t for row in rows for t in range(starts[row], stops[row]))
        == list(range(max(stops)))
    ]
    return max(tilings, key=lambda rows: sum(gains[row] for row in rows))
