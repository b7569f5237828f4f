"""gpuclaim.render(): a job script from the templates."""

import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from gpuclaim import config, schedulers
from gpuclaim.base import children, quoting
from gpuclaim.base.checks import checked, one_of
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
    job, client = spec.parse(command, options), schedulers.client_for(scheduler)
    return script(
        job, client, lambda: client.save_environment(job, is_rendered=True), is_rendered=True
    )


def script(
    job: JobSpec,
    client: Client,
    save_environment: Callable[[], str] = lambda: "",
    is_rendered: bool = False,
) -> str:
    """Renders the job with the scheduler's template.

    That calls `save_environment` if it wants the user's variables in a file, and gets the path.
    A script that `is_rendered` goes to the user, who may submit it at any time.
    """
    site, save_once = config.load(), functools.cache(save_environment)
    variables = {
        "gpuclaim": _own_command(),
        "scheduler": client.name,
        "is_rendered": is_rendered,
        "save_environment": save_once,
        **client.template_variables(job, site),
    }
    gpu_options = client.gpu_options(job, site) if job.gpus else []
    folders = _folders(job.templates)
    if job.launcher:
        variables["launcher"] = _launcher(job.launcher, folders.values())
        variables["each_node"] = f"each_node/{client.name if job.nodes > 1 else 'one'}.sh.j2"
    try:
        template = _environment(folders).get_template(f"{client.name}.sh.j2")
        text = template.render(job=job, site=site, gpu_options=gpu_options, **variables)
    except GpuClaimError:
        raise
    except Exception as error:  # A template's expression can raise anything.
        raise ConfigError(_explain(error)) from None
    if not text.startswith("#!"):
        raise ConfigError(f"{template.filename}, line 1: a script must start with #!")
    ignored = [option for option in gpu_options if option not in text]
    if (job.launcher or job.nodes > 1) and "GPUCLAIM_NODES" not in text:
        ignored.append("nodes and launchers")
    if job.summary and not re.search(r" (--summary|summarise) ", text):
        ignored.append("summary")
    if save_once.cache_info().currsize and quoting.word(save_once()) not in text:
        ignored.append("the block `variables`")
    if ignored:
        raise ConfigError(
            f"{template.filename} or its base.sh.j2 ignores {' and '.join(ignored)}; "
            "have it extend the built-in template, or copy that again"
        )
    return text


def _own_command() -> list[str]:
    # Under -m, a file in the job's folder could shadow a standard module.
    program = os.path.join(os.path.dirname(sys.executable), "gpuclaim")
    return [program] if os.path.exists(program) else children.module_command("gpuclaim")


def _folders(own_folder: str | None) -> dict[str, str]:
    """Returns the job's, the user's, the site's and the built-in folder, in the order of search."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return {
        **({"job": own_folder} if own_folder else {}),
        "user": f"{home}/gpuclaim/templates",
        "site": SITE_TEMPLATES,
        "gpuclaim": str(_BUILT_IN),
    }


def _launcher(name: str, folders: Iterable[str]) -> str:
    """Returns the name of the launcher's template."""
    found = (path for folder in folders for path in Path(folder).glob("launchers/*.sh.j2"))
    names = sorted({path.name.removesuffix(".sh.j2") for path in found})
    return f"launchers/{checked('launcher', one_of(*names), name)}.sh.j2"


def _environment(folders: dict[str, str]) -> jinja2.Environment:
    search = list(folders.values())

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
