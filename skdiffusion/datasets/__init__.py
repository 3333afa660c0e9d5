"""Two small sets of labelled sequences, which ship with the package."""

from __future__ import annotations

from importlib.resources import files

import numpy as np
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array

__all__ = ["load_japanese_vowels", "load_shoulder_exercises"]


def load_japanese_vowels(
    *, return_X_y: bool = False
) -> Bunch | tuple[list[Array], Array]:
    """Load 640 utterances of the vowels /ae/, labelled by speaker (9 classes).

    Collected by Kudo, Toyama and Shimbo (1999), and licensed under CC BY 4.0.

    Parameters
    ----------
    return_X_y : bool, default=False
        Whether to return ``(data, target)`` instead of a Bunch.

    Returns
    -------
    Bunch or tuple
        data : list of 640 ndarrays of shape (n_frames, 12)
            Cepstral coefficients, from 7 to 29 frames in each utterance.
        target : ndarray of shape (640,)
            The speaker, as an index into `target_names`.
        target_names : ndarray of shape (9,)
            The speakers' numbers, "1" to "9".
        feature_names : list of str
            The names of the coefficients.
        fold : ndarray of shape (640,)
            The official split, for `PredefinedSplit`: -1 to train and 0 to test.
        DESCR : str
            A description, with the credit and the licence.

    Examples
    --------
    >>> from skdiffusion.datasets import load_japanese_vowels
    >>> X, y = load_japanese_vowels(return_X_y=True)
    >>> len(X), X[0].shape
    (640, (20, 12))
    """
    bunch = _load("japanese_vowels", [f"cepstrum_{k}" for k in range(1, 13)])
    return (bunch.data, bunch.target) if return_X_y else bunch


def load_shoulder_exercises(
    *, return_X_y: bool = False
) -> Bunch | tuple[list[Array], Array]:
    """Load 140 smartwatch recordings of shoulder exercises (7 classes, 10 subjects).

    Collected by Burns and others (2018), and licensed under BSD-3-Clause.

    Parameters
    ----------
    return_X_y : bool, default=False
        Whether to return ``(data, target)`` instead of a Bunch.

    Returns
    -------
    Bunch or tuple
        data : list of 140 ndarrays of shape (n_frames, 6)
            Accelerometer and gyroscope at 10 Hz, from 189 to 523 frames in each.
        target : ndarray of shape (140,)
            The exercise, as an index into `target_names`.
        target_names : ndarray of shape (7,)
            The exercises' abbreviations.
        feature_names : list of str
            The sensors' axes.
        groups : ndarray of shape (140,)
            The subject, from 0 to 9.
        fold : ndarray of shape (140,)
            Five folds of two subjects each, for `PredefinedSplit`.
        DESCR : str
            A description, with the credit and the licence.

    Examples
    --------
    >>> from skdiffusion.datasets import load_shoulder_exercises
    >>> exercises = load_shoulder_exercises()
    >>> exercises.data[0].shape, str(exercises.target_names[exercises.target[0]])
    ((266, 6), 'PEN')
    """
    bunch = _load("shoulder_exercises", ["ax", "ay", "az", "wx", "wy", "wz"])
    return (bunch.data, bunch.target) if return_X_y else bunch


def _load(name: str, feature_names: list[str]) -> Bunch:
    folder = files(__name__) / "data"
    with (folder / f"{name}.npz").open("rb") as file, np.load(file) as stored:
        frames = stored["frames"].astype(np.float64)
        target_names, target = np.unique(stored["labels"], return_inverse=True)
        return Bunch(
            data=np.split(frames, np.cumsum(stored["lengths"])[:-1]),
            target=target,
            target_names=target_names,
            feature_names=feature_names,
            DESCR=(folder / f"{name}.txt").read_text(encoding="utf-8"),
            **{
                key: stored[key].astype(np.int64)
                for key in ("groups", "fold")
                if key in stored
            },
        )
