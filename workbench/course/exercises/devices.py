"""Exercises of the lesson on many devices."""

from typing import Any

import numpy as np

from workbench.course.exercises.judge import Exercise, Wrong, attempt, prediction


def ring_all_reduce(answer: Any) -> None:
    for devices, size in [(2, 4), (3, 3), (4, 16), (5, 20)]:
        vectors = np.random.default_rng(devices).integers(100, size=(devices, size)).astype(float)
        own = [vector.copy() for vector in vectors]
        sent = [0] * devices
        described = f"{devices} devices and vectors of {size} numbers"

        def send(source: int, part: slice, add: bool, own: Any = own, sent: Any = sent) -> None:
            target = own[(source + 1) % len(own)]
            values = own[source % len(own)][part]
            target[part] = target[part] * add + values
            sent[source % len(own)] += len(values)

        attempt(answer, described, devices, size, send, returns=False)
        if wrong := [device for device in range(devices) if not np.array_equal(own[device], vectors.sum(axis=0))]:
            raise Wrong(f"With {described}, device {wrong[0]} does not end with the sum of all vectors.")
        if max(sent) > (enough := 2 * (devices - 1) * size // devices):
            raise Wrong(f"With {described}, a device sent {max(sent)} numbers, where {enough} would do.")


EXERCISES: dict[str, Exercise] = {
    "handover_time": prediction(
        26.2144,
        "Find the bytes of one token's keys and values in all layers first.",
        {13.1072: "A token has both keys and values, of 2 bytes a number.", 0.0262144: "The answer is in ms."},
    ),
    "ring_all_reduce": ring_all_reduce,
}
