"""Playing a list of jobs, and saying how the policy did."""

from vecenv.evaluation.evaluating import evaluate
from vecenv.evaluation.report import Report

__all__ = ["Report", "evaluate"]
