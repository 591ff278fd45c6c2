"""The routes, as a FastAPI app that the guard hands their requests to."""

import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from gradio.route_utils import get_request_origin
from starlette.exceptions import HTTPException

from shardstudio import __version__, pipelines
from shardstudio.engine import OWNER
from shardstudio.engine.intake.inventory import tasks_of
from shardstudio.errors import BadInput, StudioError
from shardstudio.requests.batches import Batch
from shardstudio_ui.api import jobs
from shardstudio_ui.files import Uploads, no_room
from shardstudio_ui.openai_api import answers, batches
from shardstudio_ui.openai_api.errors import Refusal, refusal_of
from shardstudio_ui.openai_api.gate import EDITS, HEALTH, RESULTS, Gate
from shardstudio_ui.openai_api.schema import Edit, Generation, Model, Models, Pictures, State
from shardstudio_ui.server.access import Access
from shardstudio_ui.studio import Studio


def build(studio: Studio, access: Access, uploads: Uploads) -> FastAPI:
    app = FastAPI(
        title="Shard Studio",
        version=__version__,
        openapi_url="/v1/openapi.json",
        docs_url=None,  # those pages load their scripts from another server
        redoc_url=None,
        redirect_slashes=False,
        form_limits={"max_files": 20, "max_fields": 64},
    )

    async def refuse(request: Request, error: Exception) -> Response:
        return refusal_of(error, request, studio.engine).response()

    for kind in (HTTPException, RequestValidationError, StudioError, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, access, uploads, studio.settings.limits.max_upload)
    for router in (_picture_routes(studio), _server_routes(studio)):
        app.include_router(router)
    return app


def _picture_routes(studio: Studio) -> APIRouter:
    router, engine, links = APIRouter(), studio.engine, answers.Links()

    async def answer(request: Request, asked: Generation | Edit, batch: Batch) -> Response:
        call = await _finished(studio, request, batch)
        files = [Path(file) for file in call.files or ()]
        pictures = await asyncio.to_thread(
            answers.described, asked, batch.request.model or "", call
        )
        if asked.stream:
            task = "edit" if isinstance(asked, Edit) else "generation"
            return answers.as_events(pictures, files, f"image_{task}.completed")
        if not answers.wants_urls(asked, pictures.model):
            return answers.with_base64(pictures, files)
        root = get_request_origin(request, request.url.path)
        return answers.with_urls(pictures, [f"{root}{RESULTS}/{links.add(f)}" for f in files])

    @router.post("/v1/images/generations", response_model=Pictures)
    async def generate(asked: Generation, request: Request) -> Response:
        """Draw from text."""
        owner = request.state.visitor == OWNER
        batch = await jobs.in_own_thread(batches.generation, engine, asked, owner)
        return await answer(request, asked, batch)

    @router.post(EDITS, response_model=Pictures)
    async def edit(
        asked: Annotated[Edit, Form(media_type="multipart/form-data")], request: Request
    ) -> Response:
        """Change pictures as the prompt says, or repaint where a mask is transparent."""
        visitor = request.state.visitor
        await jobs.in_own_thread(engine.check_room, visitor)  # a large mask takes seconds to read
        folder = _new_folder(studio)
        try:
            batch = await jobs.in_own_thread(batches.edit, engine, asked, visitor == OWNER, folder)
            request.state.has_inputs = visitor != OWNER  # who has no quota
            return await answer(request, asked, batch)
        finally:
            await jobs.in_own_thread(shutil.rmtree, folder, True)

    @router.get(f"{RESULTS}/{{name}}", include_in_schema=False)
    async def result(name: str) -> Response:
        return links.response(name)

    return router


async def _finished(studio: Studio, request: Request, batch: Batch) -> jobs.Call:
    """A caller that hangs up cancels its job."""
    async with contextlib.aclosing(jobs.follow(studio, batch, request.state.visitor)) as following:
        async for call in following:
            if call.files is not None:
                return call
            if await request.is_disconnected():
                break
    raise jobs.JobCancelled


def _new_folder(studio: Studio) -> Path:
    try:
        return Path(tempfile.mkdtemp(dir=studio.files.root))
    except OSError as error:
        raise no_room("The upload", error.strerror) from None


def _server_routes(studio: Studio) -> APIRouter:
    router, engine = APIRouter(), studio.engine

    @router.get("/v1/models")
    def models(request: Request) -> Models:
        """Those that this caller may name, with the default for drawing first."""
        owner = request.state.visitor == OWNER
        engine.resolver.library.refresh(owner)
        listed = {
            c.name: c for task in pipelines.tasks() for c in engine.resolver.choices(task, owner)
        }
        return Models(
            data=[Model(id=c.name, name=c.title, tasks=[*tasks_of(c)]) for c in listed.values()]
        )

    @router.get("/v1/models/{name:path}")
    def model(name: str, request: Request) -> Model:
        if found := next((model for model in models(request).data if model.id == name), None):
            return found
        raise Refusal(404, "There is no such model. See /v1/models.", "model_not_found", "model")

    @router.post("/v1/unload")
    def unload(request: Request) -> State:
        """For the owner. It answers when the cards are free."""
        visitor = request.state.visitor
        try:
            engine.unload(visitor)
        except BadInput as error:
            raise Refusal(409 if visitor == OWNER else 403, str(error)) from None
        return State(status="unloaded")

    @router.get(HEALTH)
    @router.head(HEALTH, include_in_schema=False)
    async def health(response: Response) -> State:
        """Whether jobs go on. It needs no key."""
        is_healthy = engine.is_healthy
        response.status_code = 200 if is_healthy else 503
        response.headers["cache-control"] = "no-store"
        return State(status="ok" if is_healthy else "unavailable")

    return router
