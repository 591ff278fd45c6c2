"""Command line: runs one stage, or all of them in order."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from training import edit, evaluation, examples, export, flux, inpaint, text, vae

_PACKAGE = Path(__file__).parent


def _export(work: Path, assets: Path) -> None:
    trained = vae.trained(work), text.trained(work), flux.trained(work), inpaint.trained(work)
    export.write_demo(assets / "demo", *trained)


def _score(work: Path, assets: Path) -> None:
    scores = evaluation.score_flux(assets / "demo", work / "flux-samples.png")
    scores |= evaluation.score_inpaint(assets / "demo", work / "inpaint-samples.png")
    scores |= evaluation.score_edit(assets / "demo", work / "edit-samples.png")
    for name, score in scores.items():
        print(f"{name}: {score:.3f}")


STAGES: dict[str, Callable[[Path, Path], None]] = {
    "examples": lambda _, assets: examples.write_examples(assets / "examples"),
    "vae": lambda work, _: vae.train(work),
    "text": lambda work, _: text.train(work),
    "flux": lambda work, _: flux.train(work),
    "inpaint": lambda work, _: inpaint.train(work),
    "export": _export,
    # The editor builds on the exported Flux, so it can be trained again without the rest.
    "edit": lambda work, assets: edit.train(work, assets / "demo"),
    "export-edit": lambda work, assets: export.write_editor(assets / "demo", edit.trained(work)),
    "score": _score,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m training", description="Train the demo models. Run it again to resume."
    )
    parser.add_argument("stage", nargs="?", choices=STAGES, help="default: every stage, in order")
    parser.add_argument("--threads", type=int, default=1, help="torch threads (default: 1)")
    parser.add_argument("--work", type=Path, default=_PACKAGE / "work", help="checkpoint folder")
    parser.add_argument(
        "--assets", type=Path, default=_PACKAGE.parent / "assets", help="output folder"
    )
    args = parser.parse_args()
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    torch.set_num_threads(args.threads)
    # Tiny gradients become denormal numbers, which are very slow on a CPU.
    torch.set_flush_denormal(True)
    args.work.mkdir(parents=True, exist_ok=True)
    for stage in [args.stage] if args.stage else STAGES:
        torch.manual_seed(0)
        STAGES[stage](args.work, args.assets)


if __name__ == "__main__":
    main()
