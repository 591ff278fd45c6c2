"""Builds the page of another copy of the app, and prints each family that it can plan for."""

import contextlib
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sys.path[:0] = [str(folder / "app"), str(folder / "components")]
    from shardstudio import pipelines
    from shardstudio.checkpoints import catalog, synthetic
    from shardstudio.cli import bench
    from shardstudio.cli.main import parser
    from shardstudio.engine import Engine
    from shardstudio.engine.status import Watcher
    from shardstudio.planning import named_host
    from shardstudio.settings import Settings
    from shardstudio_ui import page
    from shardstudio_ui.files import Files
    from shardstudio_ui.studio import Studio

    for row in bench._rows(parser().parse_args(["bench"])):
        synthetic.compute_bound(row.kind)
    settings = Settings(data_dir=folder / "data")
    engine = Engine(settings, named_host("2x3090"))
    with contextlib.closing(engine), contextlib.closing(Files()) as files:
        page.build(Studio(settings, engine, Watcher(engine), files))
        for pipeline in pipelines.PIPELINES:
            model = catalog.default(*pipeline.kinds)
            subject = engine.subject(pipeline.request_type.kind, {"model": model.name}, owner=True)
            assert engine.planner(subject, engine.hardware).plan().gpus
            print(model.family)
