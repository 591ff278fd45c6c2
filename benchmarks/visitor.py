"""A visitor of a server on loopback. A full Gradio client for each would load the cores."""

import base64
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

    def __init__(self, address: str, login: tuple[str, str] | None = None) -> None:
        self.http = httpx.Client(base_url=address, timeout=_STUCK_SECONDS)
        self.has_key = False
        if login:
            self.http.post("/login", data={"username": login[0], "password": login[1]})
        config = self.http.get("/config").raise_for_status().json()
        self._props = {part["id"]: part["props"] for part in config["components"]}
        self._endpoints = {event["api_name"]: event for event in config["dependencies"]}

    def use_key(self, key: str) -> None:
        """For OpenAI's routes, and for the page, which then shows that key's jobs."""
        self.http.headers["authorization"] = f"Bearer {key}"
        self.has_key = True
        assert self.http.post("/?key", data={"key": key}).is_redirect

    def upload(self, path: Path) -> dict[str, Any]:
        answer = self.http.post(
            "/gradio_api/upload", files={"files": (path.name, path.read_bytes())}
        )
        return {"path": answer.raise_for_status().json()[0], "meta": {"_type": "gradio.FileData"}}

    def images(self, files: dict[str, Path], **fields: Any) -> list[bytes]:
        """Speaks OpenAI's API. With ``files`` it is an edit."""
        if files:
            sent = {name: (path.name, path.read_bytes()) for name, path in files.items()}
            answer = self.http.post("/v1/images/edits", data=fields, files=sent)
        else:
            answer = self.http.post("/v1/images/generations", json=fields)
        if answer.is_error:
            raise Refused(answer.json()["error"]["message"])
        return [
            self.http.get(picture["url"]).raise_for_status().content
            if "url" in picture
            else base64.b64decode(picture["b64_json"])
            for picture in answer.json()["data"]
        ]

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
