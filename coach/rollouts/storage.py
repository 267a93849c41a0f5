"""Samples without scores as JSON data, for a checkpoint. Arrays are little-endian, in base64."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from coach.data import Continuation, Group, Prompt
from coach.environments.episode import Episode
from coach.experience import Sample
from coach.rollouts.responders import sample_of

_IDS, _WEIGHTS, _LOG_PROBS = "<i4", "u1", "<f4"
_TUPLES, _SETS = ("tool_errors", "cut_turns", "incidents"), ("notes", "versions")


def to_json(sample: Sample) -> dict[str, Any]:
    """All but its prompt or task, which follows from its draw."""
    stored = {"draw": sample.draw, "log_probs": _encode(sample.log_probs, _LOG_PROBS)}
    if (episode := sample.episode) is None:
        ids = _encode(sample.response.ids, _IDS)
        return stored | {"ids": ids, "text": sample.text, "finished": sample.finished, "version": sample.version}
    plain = {f.name: getattr(episode, f.name) for f in fields(episode) if f.name not in ("task", "rows", "log_probs")}
    rows = [
        [_encode(row.prefix, _IDS), _encode(only.ids, _IDS), _encode(only.weights, _WEIGHTS)]
        for row in episode.rows
        for only in row.continuations
    ]
    return stored | {"episode": plain | {name: sorted(plain[name]) for name in _SETS}, "rows": rows}


def from_json(stored: Mapping[str, Any], prompt: Prompt) -> Sample:
    """The sample that `to_json` was given."""
    log_probs = _decode(stored["log_probs"], _LOG_PROBS)
    if (episode := stored.get("episode")) is None:
        response = Continuation.of(_decode(stored["ids"], _IDS))
        return Sample(
            stored["draw"], prompt, response, stored["text"], stored["finished"], log_probs, stored["version"]
        )
    rows = [
        Group(_decode(prefix, _IDS), [Continuation(_decode(ids, _IDS), _decode(weights, _WEIGHTS))])
        for prefix, ids, weights in stored["rows"]
    ]
    episode |= {name: tuple(episode[name]) for name in _TUPLES} | {name: frozenset(episode[name]) for name in _SETS}
    return sample_of(stored["draw"], Episode(task=prompt.content, rows=rows, log_probs=log_probs, **episode))


def _encode(values: Any, dtype: str) -> str:
    return b64encode(np.asarray(values).astype(dtype).tobytes()).decode()


def _decode(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(b64decode(text), dtype).copy()
