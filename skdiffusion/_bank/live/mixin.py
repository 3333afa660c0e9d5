"""The bank's methods for recordings that are not one whole sequence."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skdiffusion._bank.ensemble import Ensemble
from skdiffusion._bank.live import decoding
from skdiffusion._bank.live.online import OnlineBankFilter
from skdiffusion._bank.live.reader import Reader
from skdiffusion._bank.views.base import Batch
from skdiffusion._bank.weights import ClassWeights
from skdiffusion._core.arrays import Array
from skdiffusion._input.forms import SequencesLike, require_sequences
from skdiffusion._input.schema import DataSchema


class LiveMixin:
    """Gives a bank `decode` and `online_filter`."""

    if TYPE_CHECKING:
        classes_: Array
        class_prior_: Array
        _schema: DataSchema

        @property
        def _ensemble(self) -> Ensemble: ...

        @property
        def _class_weights(self) -> ClassWeights: ...

        def _read(self, X: SequencesLike) -> Batch: ...

    def decode(self, X: SequencesLike) -> list[Bunch]:
        """Cut recordings of several classes in a row into labelled segments.

        This is connected-word decoding. Pauses need not have been seen in training.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The recordings.

        Returns
        -------
        list of Bunch
            For each recording, the arrays ``labels``, ``starts`` and ``stops``:
            ``labels[i]`` is the class of the frames ``starts[i]:stops[i]``. Frames in
            no segment are pauses.
        """
        require_sequences(X)
        batch, reader = self._read(X), self._reader()
        monitor = reader.monitor()
        data = monitor.checked(self._schema, batch.data) if monitor else batch.data
        return [
            Bunch(labels=self.classes_[codes], starts=starts, stops=stops)
            for _, codes, starts, stops in decoding.decode(reader, data, batch.n_jobs)
        ]

    def online_filter(self) -> OnlineBankFilter:
        """Start to classify a sequence that arrives one frame at a time.

        Returns
        -------
        OnlineBankFilter
            It holds all the state; the bank does not change.
        """
        check_is_fitted(self)
        return OnlineBankFilter(self._reader(), self._schema, self.classes_)

    def _reader(self) -> Reader:
        return Reader(self._ensemble, self.class_prior_, self._class_weights.shares)
