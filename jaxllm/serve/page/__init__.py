"""The page at /: the static files of this folder."""

from starlette.routing import BaseRoute


def page_routes() -> list[BaseRoute]:
    return []
