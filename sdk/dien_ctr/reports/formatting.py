"""Display names, definitions and verbal interpretations of the metrics."""

from dien_model.evaluation.confidence_intervals import Interval

METRIC_NAMES = {
    "pairs": "Pairs",
    "auc": "AUC",
    "gauc": "GAUC",
    "log_loss": "Log loss",
    "predicted_over_observed": "Predicted / observed",
    "calibration_error": "Calibration error",
}
METRIC_DEFINITIONS = {
    "auc": "AUC: the probability that a clicked item scores above an unclicked one. 0.5 is chance, and 1 is perfect.",
    "gauc": "GAUC: the weighted mean of the per-user AUCs.",
    "log_loss": "Log loss: the mean negative log-likelihood. Lower is better. Chance predicts the mean rate.",
    "predicted_over_observed": "Predicted / observed: predicted clicks divided by observed clicks. 1 is unbiased.",
    "calibration_error": "Calibration error: the mean absolute gap between predicted and observed CTR in ten bins.",
}
INTERVAL_NOTE = "Ranges are 95% confidence intervals, clustered by user."
MAX_BIAS = 1.25  # a predicted / observed ratio above this or below its inverse is miscalibrated

_NEGLIGIBLE_AUC_GAIN = 0.01
_NEGLIGIBLE_BIAS = 0.05


def format_cell(value: Interval | float | None, spec: str = ".4f") -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:{spec}}"


def is_better_than_chance(auc: Interval) -> bool:
    return auc.low > 0.5 + _NEGLIGIBLE_AUC_GAIN


def describe_auc(auc: Interval) -> str:
    return f"{'better' if is_better_than_chance(auc) else 'worse' if auc.high < 0.5 else 'no better'} than chance"


def describe_bias(ratio: Interval, outcome: str = "clicks") -> str:
    """Return a predicate, such as "predicts 1.30 (1.25 to 1.35) times the clicks, which is too many"."""
    if ratio.low <= 1 <= ratio.high:
        is_precise = ratio.low > 1 / MAX_BIAS and ratio.high < MAX_BIAS
        interpretation = "right to within sampling noise" if is_precise else "too uncertain to say"
    elif abs(ratio.value - 1) <= _NEGLIGIBLE_BIAS:
        interpretation = "close"
    else:
        interpretation = "too many" if ratio.value > 1 else "too few"
    return f"predicts {ratio:.2f} times the {outcome}, which is {interpretation}"
