"""A FastAPI service with a daily budget for each tenant. docs/fastapi.md shows how to run it."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from math import ceil
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from openai import AsyncOpenAI
from starlette.middleware.base import RequestResponseEndpoint

import agent_spend

TENANTS = {"key-1": "acme", "key-2": "globex"}  # your own authentication goes here
MODEL = "gpt-5.4"

Question = Annotated[str, Body(embed=True)]

app = FastAPI()
client = AsyncOpenAI()


# Not a dependency: FastAPI's own tracing restores the context after each, which drops the label.
@app.middleware("http")
async def label_tenant(request: Request, call_next: RequestResponseEndpoint) -> Response:
    if (tenant := TENANTS.get(request.headers.get("x-api-key", ""))) is None:
        return Response(status_code=401)
    with agent_spend.labels(tenant=tenant):
        return await call_next(request)


@app.exception_handler(agent_spend.BudgetExceeded)
async def over_budget(request: Request, error: agent_spend.BudgetExceeded) -> JSONResponse:
    headers = {}
    if error.resets_at is not None:
        seconds = (error.resets_at - datetime.now(UTC)).total_seconds()
        headers["Retry-After"] = str(max(1, ceil(seconds)))
    return JSONResponse({"spent_usd": error.spent_usd, "limit_usd": error.limit_usd}, 429, headers)


@app.post("/answer")
async def answer(question: Question) -> str:
    return (await client.responses.create(model=MODEL, input=question)).output_text


# A stream sends its status before it calls the model, so the budget is checked first.
@app.post("/stream", dependencies=[Depends(agent_spend.check_budgets)])
async def stream(question: Question) -> StreamingResponse:
    async def words() -> AsyncIterator[str]:
        async with client.responses.stream(model=MODEL, input=question) as events:
            async for event in events:
                if event.type == "response.output_text.delta":
                    yield event.delta

    return StreamingResponse(words(), media_type="text/plain")
