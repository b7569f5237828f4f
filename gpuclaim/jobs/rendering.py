"""gpuclaim.render(): a job script from the templates."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from gpuclaim import config, schedulers
from gpuclaim.base import quoting
from gpuclaim.base.errors import ConfigError, GpuClaimError
from gpuclaim.jobs import spec
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import Client
from gpuclaim.schedulers.job_spec import JobSpec

if TYPE_CHECKING:
    from typing_extensions import Unpack

SITE_TEMPLATES = "/etc/gpuclaim/templates"
_PACKAGE = Path(__file__).parents[1]
# The wheel has them inside the package, and a checkout beside it.
_BUILT_IN = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"


def render(
    command: Sequence[str] = (), *, scheduler: str | None = None, **options: "Unpack[JobOptions]"
) -> str:
    """Returns the script that `submit` would submit. A `workload` gets `command` as arguments."""
    return script(spec.parse(command, options), schedulers.client_for(scheduler))


def script(job: JobSpec, client: Client) -> str:
    """Renders the job with the scheduler's template."""
    site = config.load()
    variables = client.template_variables(job, site)
    try:
        template = _environment(job.templates).get_template(f"{client.name}.sh.j2")
        text = template.render(job=job, site=site, **variables)
    except GpuClaimError:
        raise
    except Exception as error:  # A template's expression can raise anything.
        raise ConfigError(_explain(error)) from None
    if not text.startswith("#!"):
        raise ConfigError(f"{template.filename}, line 1: a script must start with #!")
    return text


def _environment(own_folder: str | None) -> jinja2.Environment:
    """Returns Jinja, set to search the job's, the user's, the site's and the built-in templates."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    folders = {
        "user": f"{home}/gpuclaim/templates",
        "site": SITE_TEMPLATES,
        "gpuclaim": str(_BUILT_IN),
    }
    search = [*filter(None, [own_folder]), *folders.values()]

    def loader(paths: Sequence[str]) -> jinja2.BaseLoader:
        return jinja2.FileSystemLoader(paths, encoding="utf-8-sig")

    # "site/sge.sh.j2" is the site's if it has one, and otherwise the built-in one.
    levels = {name: loader(search[search.index(folder) :]) for name, folder in folders.items()}
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PrefixLoader(levels), loader(search)]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        word=quoting.word,
        words=quoting.words,
        directive=quoting.directive,
        clock=_clock,
        span=_span,
    )
    return environment


def _clock(seconds: int) -> str:
    """Formats a time limit as H:MM:SS."""
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _span(tasks: range) -> str:
    """Formats an array's tasks as FIRST-LAST or FIRST-LAST:STEP."""
    return f"{tasks[0]}-{tasks[-1]}" + (f":{tasks.step}" if tasks.step > 1 else "")


def _explain(error: Exception) -> str:
    """Says in which template and line the error arose, and what it is."""
    # Jinja rewrites tracebacks so that templates' own lines appear in them.
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.endswith(".py")
    ]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else "a template"
    if isinstance(error, RecursionError):
        return f'{place}: it extends itself; write {{% extends "gpuclaim/NAME" %}}'
    if isinstance(error, jinja2.TemplateNotFound):
        return f"{place}: there is no template {error.name}"
    if isinstance(error, UnicodeDecodeError):
        return f"{place}: not UTF-8; save it as UTF-8"
    return f"{place}: {getattr(error, 'message', None) or error}"
