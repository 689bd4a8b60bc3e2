"""MLflow's server, opening on runs: `mlflow server --app-name hyperprune`.

A click on an experiment leads to the view that the browser remembers, whatever the experiment's kind.
A new browser would get the one for traces of language models, which shows no runs.
"""

from pathlib import Path

from fastapi import FastAPI
from flask import request
from mlflow.server import app
from mlflow.server.fastapi_app import create_fastapi_app

_REMEMBER = """<script>localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"'</script>"""


def create_app() -> FastAPI:
    app.before_request(_front_page)
    return create_fastapi_app(app)


def _front_page() -> str | None:
    if request.path != "/":
        return None
    page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
    return page.replace("</head>", f"{_REMEMBER}</head>", 1)
