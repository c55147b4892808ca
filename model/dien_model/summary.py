"""The results of a training run, which are stored in the checkpoint and in the version's manifest."""

from pydantic import BaseModel

from dien_model.calibration import Calibration, LogitCalibration


class Epoch(BaseModel):
    loss: float
    auc: float
    samples_per_second: float


class Summary(BaseModel):
    events: int
    targets: int
    last_time: int  # of the log, in Unix milliseconds
    trained_until: int | None = None  # the final fit saw no target from this time on
    tail_start: int | None = None  # the holdout is denser from this time on
    epochs: list[Epoch] = []
    validation: dict[str, float | None] = {}  # of the best epoch
    calibrated: bool = False
    calibration: Calibration | None = None  # from format 3 on
    conversion_calibration: LogitCalibration | None = None
    finished: bool = False
