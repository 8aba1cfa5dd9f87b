"""MLflow's server with one more page, which makes a study's view the browser's own and goes on to it.

MLflow applies a shared view only as its link is opened, and forgets it at Back or reload. What it keeps is
in the browser's storage, which only a page of the same server can write.
"""

from typing import Any

# The entry point in pyproject.toml, and the page, whose link ends in that of the shared view.
APP, PATH = "tunesemble", "/study"
PAGE = """<!doctype html><title>MLflow</title><script type="module">
const link = new URL(location.hash.slice(1), location.origin), id = link.pathname.split("/")[2];
try {
  const answer = await fetch(`/ajax-api/2.0/mlflow/experiments/get?experiment_id=${id}`);
  const tag = `mlflow.sharedViewState.${link.searchParams.get("viewStateShareKey")}`;
  const view = (await answer.json()).experiment.tags.find(({key}) => key === tag).value;
  localStorage.setItem(`MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`, view);
  link.searchParams.delete("viewStateShareKey");
} finally {
  location.replace(`/#${link.pathname}${link.search}`);
}
</script>"""


def create_app() -> Any:
    from mlflow.server.fastapi_app import app
    from starlette.responses import HTMLResponse
    from starlette.routing import Route

    app.router.routes.insert(
        0, Route(f"{PATH}/", lambda _: HTMLResponse(PAGE))
    )  # MLflow's last takes any path.
    return app
