"""Rewrites a new run as format 1 stored it, for the cases that the released folders in tests/runs do not cover."""

import json


def as_format_1(run, without=(), without_settings=()):
    """`without` are keys of the manifest, and `without_settings` flags, that the older release did not have."""
    for path in run.rglob("adaptgrit.json"):
        manifest = json.loads(path.read_text()) | {"format_version": 1}
        embeddings = [name for name, spec in manifest["adapters"].items() if spec["kind"] == "embedding"]
        manifest["adapted_embedding"] = next(iter(embeddings), None)
        manifest["has_auto_rate"] = "learning_rate" in manifest.pop("not_inherited")
        for key in without:
            del manifest[key]
        for flag in without_settings:
            del manifest["settings"][flag]
        path.write_text(json.dumps(manifest))
    for path in run.rglob("state.json"):
        state, names = json.loads(path.read_text()), {"contrastive": "embed", "sft": "score"}
        state["fit"] = {names.get(name, name): plan for name, plan in state.pop("plans").items()}
        path.write_text(json.dumps(state))
