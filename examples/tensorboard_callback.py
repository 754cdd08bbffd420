"""Log trials to TensorBoard as they train. It needs `pip install tensorboardX`. In a config:

callbacks: [{name: "tensorboard_callback.py:log_trial", live: true, args: {folder: logs}}]
"""

from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter


def log_trial(record: dict[str, Any], folder: str = "logs") -> None:
    with SummaryWriter(str(Path(folder, record["id"]))) as writer:
        for row in record["history"] if record["status"] == "running" else ():
            for name in row.keys() - {"step"}:
                writer.add_scalar(f"history/{name}", row[name], row["step"])
        for name, value in record["metrics"].items():
            if isinstance(value, int | float):
                writer.add_scalar(name, float(value), 0)
