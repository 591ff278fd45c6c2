"""A visitor of a server on loopback. A full Gradio client for each would load the cores."""

import json
import uuid
from pathlib import Path
from typing import Any

import httpx

_STUCK_SECONDS = 1800


class Refused(Exception):
    """The server answered with an error."""


class Visitor:
    """Its calls raise httpx.TransportError if the server is killed."""

    def __init__(self, address: str, config: dict[str, Any]) -> None:
        self.http = httpx.Client(base_url=address, timeout=_STUCK_SECONDS)
        self.name = self.http.get("/robots.txt").cookies["shard_visitor"].partition(".")[0]
        self._props = {part["id"]: part["props"] for part in config["components"]}
        self._endpoints = {event["api_name"]: event for event in config["dependencies"]}

    def upload(self, path: Path) -> dict[str, Any]:
        answer = self.http.post(
            "/gradio_api/upload", files={"files": (path.name, path.read_bytes())}
        )
        return {"path": answer.raise_for_status().json()[0], "meta": {"_type": "gradio.FileData"}}

    def call(self, name: str, session: str = "", event: object = None, **values: Any) -> list[Any]:
        """Speaks Gradio's queue protocol, as a browser does."""
        endpoint, session = self._endpoints[name], session or uuid.uuid4().hex
        inputs = (self._props[number] for number in endpoint["inputs"])
        data = [values.get(props.get("label"), props.get("value")) for props in inputs]
        body = {"fn_index": endpoint["id"], "session_hash": session, "data": data}
        self.http.post(
            "/gradio_api/queue/join", json=body | {"event_data": event}
        ).raise_for_status()
        output = None
        with self.http.stream("GET", f"/gradio_api/queue/data?session_hash={session}") as stream:
            for line in stream.iter_lines():
                if '"process_completed"' in line:
                    output = json.loads(line[5:])["output"]
                    break
        if output is None:
            raise httpx.ReadError("The stream ended early.")
        if "data" not in output:
            raise Refused(output.get("error"))
        return output["data"]
