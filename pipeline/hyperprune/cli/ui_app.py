"""MLflow's server, opening on the current variants: `mlflow server --app-name hyperprune`.

A page of MLflow shows the view that the browser remembers. A new browser would get the one for traces of
language models, which has no runs, and then a table of runs with no metric.
"""

import json
from pathlib import Path

from fastapi import FastAPI
from flask import Response, request
from mlflow import MlflowClient
from mlflow.server import app
from mlflow.server.fastapi_app import create_fastapi_app

from hyperprune.tracking.labels import KIND, SUPERSEDED
from hyperprune.tracking.views import variants_view

# A view is given once, so that the user's changes to it last.
_REMEMBER = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";  // it would cover half the columns
for (const [id, created, view] of VIEWS) {
  if (localStorage[`hyperprune.view.${id}`] === created + view) continue;
  localStorage[`hyperprune.view.${id}`] = created + view;
  localStorage[`MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`] = view;
}
</script>"""
# A comparison has plots, run details, parameters, metrics, artifacts and tags. Details and metrics go first.
_METRICS_FIRST = """<style>
.CompareRunView { display: flex; flex-direction: column }
.CompareRunView > :first-child { order: -3 }
.CompareRunView > :nth-last-child(5) { order: -2 }
.CompareRunView > :nth-last-child(3) { order: -1 }
</style>"""


def create_app() -> FastAPI:
    app.before_request(_front_page)
    app.after_request(_current_models)
    return create_fastapi_app(app)


def _front_page() -> str | None:
    if request.path != "/":
        return None
    client, views = MlflowClient(), []
    for experiment in client.search_experiments():
        if variants := client.search_runs(
            [experiment.experiment_id], f"tags.{KIND} = 'variant'", max_results=20
        ):
            view = variants_view({name for run in variants for name in run.data.metrics})
            views.append((experiment.experiment_id, str(experiment.creation_time), json.dumps(view)))
    page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
    return page.replace(
        "</head>", f"{_REMEMBER.replace('VIEWS', json.dumps(views))}{_METRICS_FIRST}</head>", 1
    )


def _current_models(response: Response) -> Response:
    """The Models tab shows no tags, so it leaves superseded models out. Their runs still link to them."""
    listing = request.path == "/ajax-api/2.0/mlflow/logged-models/search" and response.status_code == 200
    if listing and not request.get_json().get("filter"):
        page, old = json.loads(response.get_data()), {"key": SUPERSEDED, "value": "true"}
        page["models"] = [
            model for model in page.get("models", ()) if old not in model["info"].get("tags", ())
        ]
        response.set_data(json.dumps(page))
    return response
