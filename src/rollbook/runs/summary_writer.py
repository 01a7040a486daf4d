"""The methods of TensorBoard's `SummaryWriter`, so that a run can take its place."""

from pathlib import Path


class SummaryWriterMethods:
    """The base class of `Run`."""

    path: Path

    @property
    def log_dir(self) -> str:
        return str(self.path)

    def get_logdir(self) -> str:
        return self.log_dir
