"""The commands that fetch and check public data and models."""

import json
import sys

from cyclopts import App

import espalier

models = App(name="models", help="Fetch models.")


def prepare(
    *names: str,
    folder: str | None = None,
    manifest: str | None = None,
    mirror: str | None = None,
    repin: bool = False,
    dry_run: bool = False,
) -> None:
    """Fetch the data sets of a manifest, and write each as JSON Lines.

    Args:
        names: Fetch only the data sets of these names. The default is those of --manifest, or else those
            that the folder's own manifest lists, or else the built-in ones.
        folder: Write to this folder. The default is ESPALIER_DATA, or ~/.cache/espalier/data.
        manifest: Add the data sets that this file lists to the built-in ones.
        mirror: Read local copies from this folder, each under owner/name, in place of the hub.
        repin: Record the revision and the hash that are found, as the ones to expect from now on.
        dry_run: Print what would be fetched, and fetch nothing.
    """
    options = {"folder": folder, "manifest": manifest, "mirror": mirror}
    entries = espalier.prepare_data(names, **options, repin=repin, dry_run=dry_run)
    for entry in entries:
        pins = ", ".join(f"{name} {entry[name] or 'unpinned'}" for name in ("rows", "revision", "sha256"))
        print(f"{entry['name']}: {entry['source']} to {entry['file']}, {pins}")
    print(f"{len(entries)} data sets")


def verify(
    *names: str, folder: str | None = None, manifest: str | None = None, allow_unpinned: bool = False
) -> None:
    """Check prepared data sets for wrong hashes, revisions and counts, blank problems and test leaks.

    Args:
        names: Check only the data sets of these names. The default is those of --manifest, or else those
            that the folder's own manifest lists.
        folder: Look in this folder. The default is ESPALIER_DATA, or ~/.cache/espalier/data.
        manifest: Add the data sets that this file lists to the built-in ones.
        allow_unpinned: Warn of a missing hash or of a revision that can change, and do not fail.
    """
    verified = espalier.verify_data(names, folder=folder, manifest=manifest, allow_unpinned=allow_unpinned)
    print(f"Verified: {', '.join(verified)}.")


def overlap(train: str, /, *tests: str) -> int:
    """Print the training problems that are also test problems, in JSON Lines. Exits 1 if there are any.

    Args:
        train: Read the training problems from this file, or from prepared:NAME.
        tests: Read the test problems from these files.
    """
    found = espalier.find_overlap(train, tests)
    for row in found:
        print(json.dumps(row, ensure_ascii=False))
    print(f"{len(found)} training problems are also test problems.", file=sys.stderr)
    return int(bool(found))


@models.command
def download(*names: str, dry_run: bool = False) -> None:
    """Download models from the Hugging Face hub into its local cache.

    Args:
        names: Name the models, as owner/name or owner/name@revision, or name the set paper or tiny.
        dry_run: Print what would be fetched, and fetch nothing.
    """
    folders = espalier.download_models(names, dry_run=dry_run)
    for name, folder in folders.items():
        print(f"espalier models download {name}" if dry_run else f"{name}: {folder}")
    print(f"{len(folders)} model{'s' * (len(folders) != 1)}")


DATA_COMMANDS = (prepare, verify, overlap)
