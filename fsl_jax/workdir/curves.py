"""A stage's learning curve for TensorBoard."""

import struct
import time
from typing import Any

from fsl_jax.runtime import parallel
from fsl_jax.workdir import Workdir

BUCKET_SECONDS = 30  # between uploads


class Scalars:
    """One event file for each start of the stage.

    tensorboardX's own writer is not used: a full disk ends its thread, and training then hangs.
    """

    def __init__(self, workdir: Workdir, stage: str, first: int) -> None:
        self._workdir, self._stage = workdir, stage
        self._name = f"tensorboard/{stage}/events.out.tfevents.{time.time():.6f}"
        self._written = time.monotonic()
        # START makes TensorBoard hide what an interrupted run logged after its last checkpoint.
        self._records = _record(file_version="brain.Event:2")
        self._records += _record(step=first + 1, session_log={"status": "START"})

    def add(self, point: dict[str, Any]) -> None:
        values = [
            {"tag": f"{self._stage}/{name}", "simple_value": value}
            for name, value in point.items()
            if name != "step"
        ]
        self._records += _record(step=point["step"], summary={"value": values})
        if not self._workdir.in_bucket or parallel.on_leader(self._upload_is_due):
            self.flush()

    def flush(self) -> None:
        self._workdir.write(self._name, self._records, in_place=True)
        self._written = time.monotonic()

    def _upload_is_due(self) -> bool:
        return time.monotonic() > self._written + BUCKET_SECONDS


def _record(**fields: Any) -> bytes:
    """An event as a TFRecord: its length and its bytes, each followed by a checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
