"""gpuclaim.render(): a job script from the templates."""

import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jinja2

from gpuclaim import config, schedulers
from gpuclaim.base import children, quoting
from gpuclaim.base.checks import checked, one_of
from gpuclaim.base.errors import ConfigError, GpuClaimError, RequestError
from gpuclaim.jobs import dependencies, merging, spec
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import BatchClient, Client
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
    job, earlier = dependencies.resolve(job, client)
    renderer = Renderer(job, client)
    return renderer.script(
        lambda: client.save_environment(job, is_rendered=True), earlier=earlier, is_rendered=True
    )


class Renderer:
    """Renders one job with its scheduler's template. Making it raises if the job has a conflict."""

    def __init__(self, job: JobSpec, client: Client) -> None:
        self._client, self._site, self._folders = client, config.load(), _folders(job.templates)
        self._directives, self._answers = job.directives, dict[JobSpec, dict[str, Any]]()
        self._environment = functools.cache(_environment)
        self.job = job
        """The job as it will run."""
        if isinstance(client, BatchClient):
            built_in = functools.partial(self.draft, folders={"gpuclaim": str(_BUILT_IN)})
            self.job = merging.merge(job, client, self._site, self.draft, built_in)
        _check_limit(self.job, client)

    def draft(self, job: JobSpec, folders: dict[str, str] | None = None) -> str:
        """Returns the script of this job or of one like it, for the sake of its directives."""
        # A launcher has no directives, and may be the user's own.
        return self._render(job, folders or self._folders, {"launcher": "launchers/each.sh.j2"})[0]

    def script(
        self,
        save_environment: Callable[[], str] = lambda: "",
        record: str | None = None,
        earlier: Mapping[str, str] = MappingProxyType({}),
        is_rendered: bool = False,
    ) -> str:
        """Returns the script. It notes its ending in `record`, and reads the `earlier` jobs'.

        The template calls `save_environment` if it wants the user's variables in a file.
        A script that `is_rendered` goes to the user, who may submit it at any time.
        """
        job, save_once = self.job, functools.cache(save_environment)
        checked_jobs = [] if self._client.checks_success else list(earlier.values())
        needs_supervisor = bool(job.requeue or job.grace or checked_jobs)
        is_local = not isinstance(self._client, BatchClient)
        awaits_gpus = is_local and " --notify " in self.draft(job)
        # A local `run` block of the user's own keeps its own time, since it knows when that begins.
        timed = job._replace(limit=None) if is_local and not awaits_gpus else job
        options = _supervisor_options(timed, self._client, record, checked_jobs)
        options += ["--awaits-gpus"] if awaits_gpus else []
        variables = {
            "is_rendered": is_rendered,
            "save_environment": save_once,
            "supervisor_options": options,
            "needs_supervisor": needs_supervisor,
        }
        if job.launcher:
            variables["launcher"] = _launcher(job.launcher, self._folders.values())
        text, filename = self._render(job, self._folders, variables)
        gpu_options = self._from_scheduler(job)["gpu_options"] if job.asks_for_kind else []
        ignored = [option for option in gpu_options if option not in text]
        if (job.launcher or job.nodes > 1) and "GPUCLAIM_NODES" not in text:
            ignored.append("nodes and launchers")
        if job.summary and not re.search(r" (--summary|summarise) ", text):
            ignored.append("summary")
        if save_once.cache_info().currsize and quoting.word(save_once()) not in text:
            ignored.append("the block `variables`")
        if needs_supervisor and not re.search(r"(?s) supervise .*--(after|time|requeue)=", text):
            ignored.append("`after`, `requeue` and `grace`")
        if ignored:
            raise ConfigError(
                f"{filename} or its base.sh.j2 ignores {' and '.join(ignored)}; "
                "have it extend the built-in template, or copy that again"
            )
        return text

    def _render(
        self, job: JobSpec, folders: dict[str, str], variables: Mapping[str, object]
    ) -> tuple[str, str | None]:
        """Returns the script, and its template's file."""
        name = self._client.name
        usual = {
            "gpuclaim": _own_command(),
            "scheduler": name,
            "is_rendered": False,
            "save_environment": lambda: "",
            "supervisor_options": [],
            "needs_supervisor": False,
            "each_node": f"each_node/{name if job.nodes > 1 else 'one'}.sh.j2",
            **self._from_scheduler(job),
        }
        try:
            template = self._environment(tuple(folders.items())).get_template(f"{name}.sh.j2")
            text = template.render({**usual, **variables}, job=job, site=self._site)
        except GpuClaimError:
            raise
        except Exception as error:  # A template's expression can raise anything.
            raise ConfigError(_explain(error)) from None
        if not text.startswith("#!"):
            raise ConfigError(f"{template.filename}, line 1: a script must start with #!")
        return self._client.finished(text), template.filename

    def _from_scheduler(self, job: JobSpec) -> dict[str, Any]:
        """Returns the template's variables for which the scheduler may have to be asked."""
        job = job._replace(directives=self._directives, limit=None, output="")
        if job not in self._answers:
            own = self._client.template_variables(job, self._site)
            options = self._client.gpu_options(job, self._site) if job.gpus else []
            self._answers[job] = {**own, "gpu_options": options}
        return self._answers[job]


def _check_limit(job: JobSpec, client: Client) -> None:
    if "grace" in job.asked and not job.limit:
        raise RequestError("grace: it is for a job that has a time limit, so give one")
    if isinstance(client, BatchClient) and job.grace and job.grace >= (job.limit or 0):
        raise RequestError("grace: it comes out of the time limit, and must be less than that")


def _supervisor_options(
    job: JobSpec, client: Client, record: str | None, earlier: Sequence[str]
) -> list[str]:
    values = {
        "scheduler": client.name,
        "time": job.limit,
        "grace": job.grace,
        "requeue": job.requeue,
        "requeue-on-fault": job.requeue_on_fault,
        "nodes": job.nodes > 1 and job.nodes,
        "record": record,
    }
    options = [f"--{name}={value}" for name, value in values.items() if value]
    options += ["--has-parts"] if job.nodes > 1 and job.launcher else []
    return [*options, *(f"--after={path}" for path in earlier)]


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


def _environment(levels: tuple[tuple[str, str], ...]) -> jinja2.Environment:
    folders = dict(levels)
    search = list(folders.values())

    def loader(paths: Sequence[str]) -> jinja2.BaseLoader:
        return jinja2.FileSystemLoader(paths, encoding="utf-8-sig")

    # "site/sge.sh.j2" is the site's if it has one, and otherwise the built-in one.
    named = {name: loader(search[search.index(folder) :]) for name, folder in folders.items()}
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PrefixLoader(named), loader(search)]),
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
