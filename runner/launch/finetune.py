"""Turn `runner finetune`'s arguments into a request: choose the source, and lay the settings over its config."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.keys import OF_ONE_DATA_SET, evaluations_steer, outside_the_id
from runner.config.layers import default_files, read_layers
from runner.config.secrets import sealed
from runner.config.settings import Setting, Settings, from_stored, overlay
from runner.config.validation import written_text
from runner.config.values import as_text
from runner.engine.checkpoint.transfer import WeightsFile
from runner.engine.code.importer import normalise
from runner.engine.resolve import ResolvedConfig, resolve_config
from runner.engine.trained import names_foreign_code, run_holding, weights_path
from runner.errors import InputError
from runner.launch.request import Request, Source, request_for_child, request_in
from runner.store import lock
from runner.store.directory import RunDirectory, is_intact
from runner.store.index import queries
from runner.store.index.filters import Filter

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
_FROZEN = ("train/freeze", "train/freeze_layers")


def finetuning(
    root: Path,
    reference: str | None,
    settings: Settings,
    has_files: bool,
    ignore: Sequence[str] = (),
    rename: Sequence[str] = (),
) -> Request:
    """The request of `runner finetune`.

    Args:
        root: Where the runs are.
        reference: A run, a file, or None for the best finished run that is no finetune.
        settings: The command's own, to be laid over the source's config.
        has_files: Whether the command named config files. If not, a file that holds no config gets ./config.ini.
        ignore: If there are any, the regexes of `finetune/ignore`.
        rename: Likewise, the `OLD=NEW` pairs of `finetune/rename`.
    """
    flags = {"ignore": ignore, "rename": rename}
    settings = settings | {f"finetune/{f}": Setting(list(values), f"--{f}") for f, values in flags.items() if values}
    path, run = _locate(root, reference) if reference else (None, None)
    parent = run.read().id if run else str(path) if path else None
    # A file can be replaced under its name, so for a file only its digest says which child is meant.
    if path is None and (child := _unfinished_child(root, parent, settings)):
        return child
    if path is None:
        run = run or _best_run(root)
        path = weights_path(run, None)
    if run and lock.is_held(run.path):
        raise InputError(f"Run {run.path.name} is still training, so its weights may change. Wait for it, or stop it.")
    if run and not is_intact(path):
        raise InputError(f"{path} is damaged. `runner resume {run.path.name}` restores what it can.")
    file = WeightsFile.read(path, averaged=True)
    inherited: dict[str, Any] = {"config": {}, "bases": {}}
    if run:
        record = run.read()
        parent, inherited = record.id, {"config": record.config, "bases": record.bases}
    elif file.own:
        inherited = {key: file.own[key] for key in inherited}
        unnamed = [key for key in names_foreign_code(inherited["config"]) if not written_text(settings, key)]
        if unnamed:
            section, _, key = unnamed[0].partition("/")
            name = as_text(inherited["config"][section][key])
            raise InputError(f"{path} names the code {name}. To run that code, say so with -m {unnamed[0]}={name}")
    elif not has_files:
        settings = overlay(read_layers(default_files()), settings)
    resolved = _layered(inherited, settings, file.digest())
    return request_in(root, resolved, Source(file, str(parent), inherited, not reference))


def _locate(root: Path, reference: str) -> tuple[Path | None, RunDirectory | None]:
    path = Path(reference).expanduser()
    if path.is_file() or (path.suffix.lower() in SUFFIXES and not path.is_dir()):
        return path.resolve(), run_holding(path)
    return None, queries.find(root, reference)


def _layered(inherited: dict[str, Any], settings: Settings, digest: str) -> ResolvedConfig:
    stored = from_stored(inherited["config"], "the source", inherited["bases"], inherited=True)
    root = written_text(settings, "data/root")
    new_data = root is not None and Path(sealed(root)) != Path(sealed(written_text(stored, "data/root") or ""))
    dropped = [*_FROZEN, *(OF_ONE_DATA_SET if new_data else ()), *superseded(stored, settings)]
    dropped += [key for key in stored if key.startswith("adapt/")] if "adapt/stream" in stored else []
    patience = evaluations_steer(inherited["config"])
    kept = {
        key: setting
        for key, setting in stored.items()
        if not (key in dropped or key.startswith(("finetune/", "fork/")) or outside_the_id(key, patience))
    }
    return resolve_config(overlay(kept, settings, {"finetune/source": Setting(digest, "the source")}))


def superseded(stored: Settings, settings: Settings) -> list[str]:
    """The keys of `stored` that belong to an optimizer, a schedule, a metric or a task which `settings` replace."""
    dropped = []
    for section in ("optim", "schedule"):  # the old one's arguments mean something else, or nothing, to a new one
        name = f"{section}/name"
        if (written_text(settings, name) or "").lower() not in ("", written_text(stored, name)):
            dropped += [k for k in stored if k.startswith(f"{section}/") and k not in ("optim/lr", "schedule/warmup")]
    if written_text(settings, "eval/metric") not in (None, written_text(stored, "eval/metric")):
        dropped.append("eval/mode")
    if normalise(written_text(settings, "task/name") or "") not in ("", written_text(stored, "task/name")):
        dropped += ["eval/metric", "eval/mode"]
    before = stored["model/heads"].value if "model/heads" in stored else []
    if "model/heads" in settings and isinstance(before, list):  # a head brings its own metric
        dropped += ["eval/metric", "eval/mode"] * ((written_text(settings, "model/heads") or "") != as_text(before))
    return dropped


def _unfinished_child(root: Path, parent: str | None, settings: Settings) -> Request | None:
    """A finetune that these settings began earlier, whatever has become the best run since."""
    for run in queries.list_runs(root, Filter(finetuned=True)):
        if run.status == "finished" or "fork" in run.config or parent not in (None, run.parent):
            continue
        layered = partial(_layered, settings=settings, digest=run.config["finetune"]["source"])
        if request := request_for_child(RunDirectory(run.dir), parent is None, layered):
            return request
    return None


def _best_run(root: Path) -> RunDirectory:
    rankings = queries.rank(root, where=Filter(status="finished", finetuned=False))
    if not rankings:
        raise InputError(f"{root} has no finished, scored run to finetune. Train one, or name a source with --from.")
    if len(rankings) > 1:
        tops = [(ranking.metric, ranking.runs[0]) for ranking in rankings]
        lines = [
            f"  {run.id}  {run.config['task']['name']}  {metric} {(run.best or {})['value']:.4g}"
            for metric, run in tops
        ]
        raise InputError(
            "The finished runs were scored on different data or by different metrics, so none is the best. "
            "Choose one with --from:\n" + "\n".join(lines)
        )
    return RunDirectory(rankings[0].runs[0].dir)
