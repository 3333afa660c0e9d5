"""Probability distributions over sequences, for scikit-learn."""

from skdiffusion import _exports
from skdiffusion._anomalies.detector import SequenceAnomalyDetector
from skdiffusion._anomalies.online import OnlineAnomalyFilter
from skdiffusion._bank.classifier import LikelihoodBankClassifier
from skdiffusion._bank.online import OnlineBankFilter
from skdiffusion._clustering import SequenceMixture
from skdiffusion._densities.base.temporal import OnlineFilter
from skdiffusion._densities.categorical import CategoricalDensity
from skdiffusion._densities.columns import ColumnDensity
from skdiffusion._densities.custom import FrameDensity
from skdiffusion._densities.gamma import GammaDensity
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._densities.mixture import DiagonalGMMDensity, GMMDensity
from skdiffusion._densities.network import DiffusionNetworkDensity
from skdiffusion._densities.poisson import PoissonDensity
from skdiffusion._densities.student import StudentTDensity
from skdiffusion._densities.von_mises import VonMisesDensity
from skdiffusion._fisher import FisherScores
from skdiffusion._labeler.labeler import SequenceLabeler
from skdiffusion._labeler.model import OnlineLabelFilter
from skdiffusion._live import OnlinePipelineFilter, online_filter

__version__ = "0.3.0"

__all__ = [
    "CategoricalDensity",
    "ColumnDensity",
    "DiagonalGMMDensity",
    "DiffusionNetworkDensity",
    "FisherScores",
    "FrameDensity",
    "GMMDensity",
    "GammaDensity",
    "HMMDensity",
    "LikelihoodBankClassifier",
    "OnlineAnomalyFilter",
    "OnlineBankFilter",
    "OnlineFilter",
    "OnlineLabelFilter",
    "OnlinePipelineFilter",
    "PoissonDensity",
    "SequenceAnomalyDetector",
    "SequenceLabeler",
    "SequenceMixture",
    "StudentTDensity",
    "VonMisesDensity",
    "online_filter",
]

_exports.publish(globals())
