"""Writes a bundle, proves that it learns as the learner does, and only then gives it its name."""

import json
import logging
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from espalier.base.errors import EspalierError, InputError, import_extra
from espalier.base.files import sync
from espalier.base.keys import identity
from espalier.config.layers import Overrides, Source
from espalier.online.bundle import adapter_export, case_export
from espalier.online.bundle.manifest import write_manifest
from espalier.online.cases.rule import Cases
from espalier.online.config import load_online_config
from espalier.online.log.learned import config_for, identity_of, load_learned
from espalier.online.rules import OnlineSdft
from espalier.online.state import StateFile

_log = logging.getLogger(__name__)

TOLERANCE = 1e-3
_EXPORTS: dict[type, Any] = {Cases: case_export, OnlineSdft: adapter_export}


def export_online(
    source: Source,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str],
    state: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Write a learner as an ONNX bundle, and return its manifest. With `state`, as it has learned so far."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    folder = Path(out).expanduser()
    with ExitStack() as stack:
        file = None if state is None else stack.enter_context(closing(StateFile(state, writable=False)))
        config = config_for(file, source, overrides) if file else load_online_config(source, overrides)
        if (export := _EXPORTS.get(type(config.rule))) is None:
            raise InputError(
                f"A bundle cannot learn by {config.rule.name}. Set task.rule=online-sdft or cases."
            )
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"--out {out} is taken. Name a new folder.")
        config = replace(config, model=config.model.model_copy(update={"device": "cpu", "precision": "fp32"}))
        policy = config.load_policy()
        if file:
            with file.reading():
                if (edits := file.edits())["made"] > edits["learned"]:
                    raise InputError(
                        f"The weights in {state} have not yet followed an edit of its log, and may hold "
                        "what was deleted. Wait for its rebuild, or run `espalier online rebuild`."
                    )
                load_learned(file, config, policy)
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        draft = tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.absolute().parent)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}. Name another folder.") from None
    with draft:
        # What was learned from a state is as private as that is.
        (bundle := Path(draft.name, "bundle")).mkdir(0o777 if state is None else 0o700)
        _log.info("Tracing the graphs.")
        shared = {
            "identity": identity(identity_of(config, policy)),
            "actions": list(config.task.actions),
            "max_tokens": config.task.max_tokens,
            "rule": config.rule.model_dump(mode="json"),
        }
        manifest = write_manifest(bundle, shared | export.write(config, policy, bundle))
        _log.info("Proving the bundle against torch.")
        manifest["proof"] = export.prove(config.rule, policy, bundle, Path(draft.name, "state"))
        if not (gap := manifest["proof"]["gap"]) <= TOLERANCE:
            raise EspalierError(
                f"The bundle's probabilities are {gap:.1e} from torch's, so it was not written."
            )
        (bundle / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
        for path in bundle.iterdir():
            sync(path)
        bundle.replace(folder)
    return manifest
