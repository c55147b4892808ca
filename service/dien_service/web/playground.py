"""The playground at `/`. Its files contain no data: the page calls the API like any client, with a key if required."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Demo(TypedDict):
    """The sample users and ads of `dien demo`. Only in the demo does the page store rows without confirmation."""

    users: list[str]
    ads: list[str]


router = APIRouter(include_in_schema=False)


def _create_file_endpoint(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = files(__package__).joinpath(name).read_bytes()

    async def send_file() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return send_file


router.get("/")(_create_file_endpoint("playground.html", "text/html"))
router.get("/playground.css")(_create_file_endpoint("playground.css", "text/css"))
router.get("/playground.js")(_create_file_endpoint("playground.js", "text/javascript"))


@router.get("/playground.json")
async def get_demo(request: Request) -> Demo | None:
    demo: Demo | None = request.app.state.demo
    return demo
