"""Record what a released commit does into `recorded/`, for the tests in this folder to hold later code to.

    git worktree add ../released 6d50fd4
    PYTHONPATH=../released python tests/release/record_release.py [ids|samples|runs|surface ...]

A failing pin is never mended by recording from the code that fails it, so this refuses the checkout that it lies in.
"""

import json
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import released_ids
import released_samples
import released_surface
import torch
from PIL import Image, ImageDraw
from released_project import HERE, PROJECT, RECORDED, command, project, report, stand_in_slurm

import runner

RELEASE = Path(runner.__file__).resolve().parents[1]
COLOURS = {"red": (220, 50, 40), "green": (40, 200, 70), "blue": (50, 70, 230)}


def write(name, content):
    """As JSON with a line for each small part, so that a diff can be read."""

    def text(value, indent):
        if len(line := json.dumps(value)) <= 200 or not isinstance(value, dict | list):
            return line
        inner = indent + " "
        if isinstance(value, list):
            return "[\n" + ",\n".join(inner + text(item, inner) for item in value) + f"\n{indent}]"
        items = (f"{inner}{json.dumps(key)}: {text(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"

    (RECORDED / f"{name}.json").write_text(text(content, "") + "\n")


def draw_things(root):
    """One small set that every built-in task can read: class folders, a pairs file, and COCO boxes with keypoints.

    The files are committed, because fingerprints cover their sizes, which depend on the JPEG library.
    """
    lot, images, annotations = random.Random(0), [], []
    for number in range(21):
        colour = list(COLOURS)[number % 3]
        scale = 3 if number % 5 == 0 else 1  # large enough to be decoded at a reduced size
        width, height = scale * lot.randint(90, 120), scale * lot.randint(70, 100)
        # A random backdrop makes every other crop or flip visible.
        backdrop = np.array([lot.randint(40, 200) for _ in range(48)], np.uint8).reshape(4, 4, 3)
        image = Image.fromarray(backdrop).resize((width, height), Image.Resampling.BILINEAR)
        for _ in range(1 + number % 2):
            w, h = scale * lot.randint(25, 45), scale * lot.randint(25, 45)
            x, y = lot.randint(0, width - w), lot.randint(0, height - h)
            ImageDraw.Draw(image).rectangle((x, y, x + w, y + h), COLOURS[colour])
            points = [x + w - 3, y + 3, 2, x + 3, y + 6, 2, x + w // 2, y + h - 3, 2]
            shape = {"bbox": [x, y, w, h], "keypoints": points}
            annotations.append({"id": len(annotations), "image_id": number, "category_id": 1 + number % 3} | shape)
        # Roboflow names the copies of one photo like this, and they have to stay in one split.
        stem = f"copied_jpg.rf.{number:032x}" if number in (3, 6, 9) else f"{colour}{number}"
        name = f"photos/{colour}/{stem}.jpg"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, quality=70)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
    points = ["left_top", "right_top", "bottom"]
    categories = [{"id": i, "name": name, "keypoints": points} for i, name in enumerate(COLOURS, 1)]
    (root / "annotations").mkdir()
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "annotations/train.json").write_text(json.dumps(content) + "\n")
    pairs = [(i, i + gap, "train" if i < 12 else "val") for i in (*range(9), *range(12, 18)) for gap in (1, 3)]
    lines = [f"{images[a]['file_name']},{images[b]['file_name']},{a % 3 == b % 3},{split}\n" for a, b, split in pairs]
    (root / "pairs.csv").write_text("".join(lines))


def ids():
    shutil.copytree(RELEASE / "configs", RECORDED / "configs", dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copyfile(RELEASE / "logging.yml", RECORDED / "logging.yml")
    shipped = {path.stem: released_ids.file_id(path) for path in sorted((RELEASE / "configs").glob("*.ini"))}
    write("ids", {"starter": released_ids.recipe_id(), "shipped": shipped})
    write("configs", {name: released_ids.merged(name) for name in released_ids.CONFIGS})


def samples():
    write("draws", {name: released_samples.draws(name) for name in released_samples.OWN_TASKS})
    (RECORDED / "batches").mkdir(exist_ok=True)
    facts = {}
    for name in released_samples.BUILT_IN_TASKS:
        arrays, facts[name] = released_samples.batches(name)
        np.savez_compressed(RECORDED / "batches" / f"{name}.npz", **arrays)
    write("data", {"tasks": facts, "held-out boxes": released_samples.held_out_boxes()})


def runs():
    """Three runs and their index, what the release goes on to make of them, and a queued job."""
    (RECORDED / "ends").mkdir(exist_ok=True)
    shutil.rmtree(RECORDED / "root", ignore_errors=True)
    with (
        project() as folder,
        mock.patch("socket.gethostname", return_value="workstation"),
        mock.patch("platform.platform", return_value="Linux"),
    ):
        for name, flags in (
            ("regression", ["--until", "5 steps"]),
            ("detector", ["--until", "202 steps"]),
            ("classifier", []),
        ):
            arguments = ["train", "-c", f"{name}.ini", *flags]
            with mock.patch.object(sys, "argv", ["runner", *arguments]):
                command(*arguments)
        command("tag", "classifier", "kept", "--note", "Tagged after it finished.")
        command("ls")
        shutil.copytree(folder / "runs", RECORDED / "root")
        with stand_in_slurm():
            flags = ["--until", "2 epochs", "--quiet", "--profile", "-m", "train/seed=6", "slurm/requeues=5"]
            queued = report("train", "-c", "regression.ini", "--slurm", *flags)
        (job,) = Path(queued["dir"]).glob("slurm/*_submitted.pkl")
        shutil.copyfile(job, RECORDED / "queued_job.pkl")

    found = {}
    for name in ("regression", "detector", "classifier"):
        with project(stored_runs=True):
            shown = report("show", name)
            shown["best"].pop("path")
            found[name] = {
                "listed": {key: shown[key] for key in ("id", "name", "status", "step", "total_steps", "best")},
                "eval": report("eval", name),
                "finetune": report("finetune", "-f", name, "-i", "head", "-c", "base.ini", "-m", "train/steps=1")["id"],
            }
            if shown["status"] == "paused":
                ended = report("resume", name)
                state = torch.load(ended["checkpoint"], weights_only=True)
                kept = {key: state[key] for key in ("model", "averaged") if key in state}
                torch.save(kept, RECORDED / "ends" / f"{name}.pt")
                found[name]["curves"] = report("plot", name, "--metric", "train/loss", "--metric", "train/lr")
    write("runs", {"runs": found, "queued": queued["id"]})


def surface():
    write("commands", released_surface.commands())
    write("python", released_surface.python_names())
    write("weights", {name: released_surface.weights(name) for name in released_surface.MODELS})
    write("fields", {label: list(found) for label, found in released_surface.reports().items()})


if __name__ == "__main__":
    if HERE.resolve().is_relative_to(RELEASE):
        sys.exit(f"`runner` was imported from {RELEASE}. Put a checkout of the released commit on PYTHONPATH.")
    RECORDED.mkdir(exist_ok=True)
    if not (PROJECT / "things").exists():
        draw_things(PROJECT / "things")
    parts = {part.__name__: part for part in (ids, samples, runs, surface)}
    for name in sys.argv[1:] or parts:
        parts[name]()
